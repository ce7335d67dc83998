"""The errors and costs of a study's variants, as the paper reports them."""

from collections.abc import Collection, Mapping

from data_lmdb import collate
from range_e3.costs import Cost, measure_costs, model_step
from range_e3.model.model_file import load
from range_e3.runs.ranks import ALONE, usable_device
from range_e3.studies.results import VariantResult, mean_and_spread, plus_minus
from range_e3.training import RunConfig
from range_e3.training.data.feed import Feed
from range_e3.training.data.splits import load_splits

ERRORS = {"energy_mae": "energy MAE (meV)", "forces_mae": "force MAE (meV/Å)"}
COSTS = {"seconds": "relative time", "bytes": "relative memory"}


def held_out(result: VariantResult, key: str) -> list[float]:
    """Each seed's test error, or its validation error where there is no test set, in meV."""
    return result.values("test", key) or result.values("valid", key)


def training_costs(results: Collection[VariantResult], recipe: RunConfig) -> dict[str, Cost | None]:
    """Of a training step on the run's first batch. They are measured now, so the machine should be idle."""
    data = load_splits(recipe.data).train
    batch = collate([data[index] for index in Feed(data, recipe, ALONE).plan(1)[0]])
    models = {
        result.name: load(result.runs[0], device=recipe.train.device, fused=recipe.train.fused)
        for result in results
        if result.runs
    }
    steps = [model_step(model.train(), batch) for model in models.values()]
    costs = dict(zip(models, measure_costs(steps, usable_device(recipe.train.device)), strict=True))
    return {result.name: costs.get(result.name) for result in results}


def quantity(result: VariantResult, key: str, costs: Mapping[str, Cost | None]) -> list[float]:
    """An error for each finished seed, or one cost against that of the first variant, if that has one."""
    if key in ERRORS or not result.runs:
        return held_out(result, key)
    reference = next(iter(costs.values()))
    return [getattr(costs[result.name], key) / getattr(reference, key)] if reference else []


def comparison_rows(results: Collection[VariantResult], costs: Mapping[str, Cost | None]) -> list[list[str]]:
    """A table of each variant's errors, and of its `costs` against the first variant's."""
    summaries = [summary for result in results for summary in result.summaries]
    split = "test" if any("test" in summary["errors"] for summary in summaries) else "valid"
    rows = [["variant", "n", *(f"{split} {title}" for title in ERRORS.values()), *COSTS.values(), "ms", "MB"]]
    for result in results:
        cells = [plus_minus(*mean_and_spread(quantity(result, key, costs))) for key in ERRORS | COSTS]
        cost = costs.get(result.name)
        absolute = [f"{1000 * cost.seconds:.1f}", f"{cost.bytes / 1e6:.1f}"] if cost else ["-", "-"]
        rows.append([result.name, str(len(result.runs)), *cells, *absolute])
    return rows
