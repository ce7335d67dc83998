"""A trained mace-torch model as one of ours.

`exporter.py` runs in the user's MACE environment, and writes plain arrays. `exports.py` starts it and reads those,
`conversion.py` turns them into weights, and `importing.py` holds the result to mace-torch's own energy and forces.
"""

from range_e3.model.mace_import.importing import Imported, import_mace

__all__ = ["Imported", "import_mace"]
