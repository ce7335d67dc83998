"""The Triton kernel that computes a group of small matrix multiplications in one launch.

One instance computes one tile of one output, as the sum of that output's terms. Everything about a term is an argument,
so a single compiled kernel serves every model, and a launch copies nothing to the device.
"""

TERMS = 8  # in one launch
TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 32, 32, 32
WARPS = 4
REGISTERS = 168  # of a thread
VECTOR = 4  # numbers in one load; every row of every matrix must start at a multiple of that many
VECTOR_BYTES = 4 * VECTOR

PLAIN, LEFT_TRANSPOSED, RIGHT_TRANSPOSED = 0, 1, 2
FIELDS = ("left", "right", "output", "scale", "layout", "heads", "rows", "columns", "depth", "first_tile")
"""The arguments of each term. The terms of an output are neighbours, and have the same `first_tile`."""


def _of_all_terms(field: str) -> str:
    return "(" + ", ".join(f"{field}{term}" for term in range(TERMS)) + ")"


_PARAMETERS = ", ".join(f"{field}{term}" for term in range(TERMS) for field in FIELDS)

SOURCE = f"""
import triton
import triton.language as tl

@triton.jit
def pick(term, values):
    value = values[0]
    for other in tl.static_range(1, {TERMS}):
        value = tl.where(term == other, values[other], value)
    return value

@triton.jit
def locate(matrix, row, column, rows, columns, head, heads, stacked):
    columns = columns // {VECTOR} * {VECTOR}  # the same number, but the compiler sees its divisor
    row_start = tl.where(stacked, head * rows + row, row * heads + head) * columns
    pointers = tl.multiple_of(matrix + (row_start + column), ({VECTOR_BYTES}, {VECTOR_BYTES}))
    return pointers, (row < rows) & (column < columns)

@triton.jit
def load(matrix, row, column, rows, columns, head, heads, stacked, transposed: tl.constexpr):
    if transposed:
        pointers, inside = locate(matrix, column[None, :], row[:, None], columns, rows, head, heads, stacked)
    else:
        pointers, inside = locate(matrix, row[:, None], column[None, :], rows, columns, head, heads, stacked)
    return tl.load(pointers, inside, 0.0)

@triton.jit
def multiply(left, right, row, column, rows, columns, depth, head, heads, layout: tl.constexpr):
    stacked: tl.constexpr = layout != {LEFT_TRANSPOSED}
    total = tl.zeros(({TILE_ROWS}, {TILE_COLUMNS}), tl.float32)
    for start in tl.range(0, depth, {TILE_DEPTH}, num_stages=3):
        inner = start + tl.arange(0, {TILE_DEPTH})
        left_tile = load(left, row, inner, rows, depth, head, heads, False, layout == {LEFT_TRANSPOSED})
        right_tile = load(right, inner, column, depth, columns, head, heads, stacked, layout == {RIGHT_TRANSPOSED})
        total = tl.dot(left_tile, right_tile, total, input_precision="ieee")
    return total

@triton.jit(repr=lambda _: "grouped_matmul")
def kernel({_PARAMETERS}):
    tile = tl.program_id(0)
    first_tiles = {_of_all_terms("first_tile")}
    first_term, last_term = 0, 0
    for term in tl.static_range(1, {TERMS}):
        reached = first_tiles[term] <= tile
        first_term = tl.where(reached & (first_tiles[term] > first_tiles[term - 1]), term, first_term)
        last_term = tl.where(reached, term, last_term)

    rows = pick(first_term, {_of_all_terms("rows")}).to(tl.int32)
    columns = pick(first_term, {_of_all_terms("columns")}).to(tl.int32)
    heads = pick(first_term, {_of_all_terms("heads")}).to(tl.int32)
    tile -= pick(first_term, first_tiles).to(tl.int32)
    head, tile = tile % heads, tile // heads
    tiles_across = tl.cdiv(columns, {TILE_COLUMNS})
    row = tile // tiles_across * {TILE_ROWS} + tl.arange(0, {TILE_ROWS})
    column = tile % tiles_across * {TILE_COLUMNS} + tl.arange(0, {TILE_COLUMNS})

    total = tl.zeros(({TILE_ROWS}, {TILE_COLUMNS}), tl.float32)
    # If the addresses of all three layouts were computed ahead of this loop, they would fill the registers.
    for chosen in tl.range(first_term, last_term + 1, disable_licm=True):
        left = pick(chosen, {_of_all_terms("left")})
        right = pick(chosen, {_of_all_terms("right")})
        depth = pick(chosen, {_of_all_terms("depth")}).to(tl.int32)
        layout = pick(chosen, {_of_all_terms("layout")})
        if layout == {LEFT_TRANSPOSED}:
            part = multiply(left, right, row, column, rows, columns, depth, head, heads, {LEFT_TRANSPOSED})
        elif layout == {RIGHT_TRANSPOSED}:
            part = multiply(left, right, row, column, rows, columns, depth, head, heads, {RIGHT_TRANSPOSED})
        else:
            part = multiply(left, right, row, column, rows, columns, depth, head, heads, {PLAIN})
        total += part * pick(chosen, {_of_all_terms("scale")})

    output = pick(first_term, {_of_all_terms("output")})
    stacked = pick(first_term, {_of_all_terms("layout")}) == {LEFT_TRANSPOSED}
    pointers, inside = locate(output, row[:, None], column[None, :], rows, columns, head, heads, stacked)
    tl.store(pointers, total, inside)
"""
