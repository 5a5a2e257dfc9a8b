"""Triton kernels in which a row's result depends on that row alone.

One program computes each output, and adds its terms in an order that the model's sizes fix. No sum is
split between programs, and nothing is tuned by timing.
"""

import triton
import triton.language as tl

# The compiler's default differs between releases, and it could fuse one copy of a loop and not another.
OPTIONS = {"enable_fp_fusion": False}


@triton.jit
def _add_product(
    total, inputs, weight, rows, row_count, columns,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, STEP: tl.constexpr, TRANSPOSED: tl.constexpr = False,
):  # fmt: skip
    inner = tl.arange(0, STEP)
    left = inputs + rows[:, None] * INPUTS + inner[None, :]
    STRIDE: tl.constexpr = OUTPUTS if TRANSPOSED else 1
    right = weight + columns[None, :] * (1 if TRANSPOSED else INPUTS) + inner[:, None] * STRIDE
    for start in range(0, INPUTS, STEP):
        inside = inner < INPUTS - start
        states = tl.load(left + start, (rows[:, None] < row_count) & inside[None, :], 0.0)
        weights = tl.load(right + start * STRIDE, (columns[None, :] < OUTPUTS) & inside[:, None], 0.0)
        total = tl.dot(states.to(weights.dtype), weights, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["row_count"])
def product(
    output, inputs, weight, bias, low_inputs, low_weight, row_count,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`inputs @ weight.T + low_inputs @ low_weight.T + bias`, added in float32 and rounded once."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _add_product(total, inputs, weight, rows, row_count, columns, OUTPUTS, INPUTS, STEP)
    if RANK > 0:
        total = _add_product(total, low_inputs, low_weight, rows, row_count, columns, OUTPUTS, RANK, STEP)
    if bias is not None:
        total += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)[None, :]
    inside = (rows[:, None] < row_count) & (columns[None, :] < OUTPUTS)
    tl.store(output + rows[:, None] * OUTPUTS + columns[None, :], total, inside)


@triton.jit(do_not_specialize=["row_count"])
def route(
    chosen, shares, logits, bias, row_count, scale,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, NORMALISED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each token chooses by `sigmoid(logits) + bias`, and weighs its choices without the bias."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, COLUMNS)[None, :]
    chances = tl.sigmoid(
        tl.load(logits + rows * EXPERTS + experts, (rows < row_count) & (experts < EXPERTS), 0.0)
    )
    # A row of NaN must still choose real experts, or the lists of the other rows would be wrong.
    scores = tl.where(chances >= 0, chances, 0.0)
    scores += tl.load(bias + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    turns = tl.full((ROWS, COLUMNS), CHOICES, tl.int32)  # At which each expert is chosen.
    for turn in tl.static_range(CHOICES):
        is_best = experts == tl.argmax(tl.where(turns == CHOICES, scores, -float("inf")), 1)[:, None]
        turns = tl.where(is_best, turn, turns)
    if NORMALISED:
        chances /= tl.sum(tl.where(turns < CHOICES, chances, 0.0), 1)[:, None] + 1e-20
    is_stored = (rows < row_count) & (turns < CHOICES)
    tl.store(chosen + rows * CHOICES + turns, experts, is_stored)
    tl.store(shares + rows * CHOICES + turns, chances * scale, is_stored)


@triton.jit(do_not_specialize=["pair_count"])
def group_pairs(order, counts, chosen, pair_count, STEP: tl.constexpr):
    """A pair is a token with one of its choices. One program lists an expert's, after earlier experts'."""
    expert, steps = tl.program_id(0), tl.arange(0, STEP)
    first = 0
    for start in range(0, pair_count, STEP):
        owners = tl.load(chosen + start + steps, start + steps < pair_count, expert + 1)
        first += tl.sum((owners < expert).to(tl.int32))
    end = first
    for start in range(0, pair_count, STEP):
        owners = tl.load(chosen + start + steps, start + steps < pair_count, expert + 1)
        is_own = (owners == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(is_own, 0) - 1, start + steps, is_own == 1)
        end += tl.sum(is_own)
    tl.store(counts + expert, end - first)


@triton.jit(do_not_specialize=["pair_count"])
def expert_product(
    output, inputs, weights, biases, order, counts, pair_count,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TRANSPOSED: tl.constexpr, PAIRS_A_ROW: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """For each pair, its row of `inputs` times its expert's matrix.

    Each expert's pairs fill tiles of their own. The grid has room for any routing, and spare programs end.
    """
    tile, experts = tl.program_id(0), tl.arange(0, EXPERT_COLUMNS)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64))
    if expert < EXPERTS:
        places = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        listed = order + tl.sum(tl.where(is_earlier, sizes, 0)) + places
        pairs = tl.load(listed, places < tl.load(counts + expert), pair_count).to(tl.int64)
        columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        total = _add_product(
            tl.zeros((ROWS, COLUMNS), tl.float32), inputs, weights + expert * (OUTPUTS * INPUTS),
            pairs // PAIRS_A_ROW, pair_count // PAIRS_A_ROW, columns, OUTPUTS, INPUTS, STEP, TRANSPOSED,
        )  # fmt: skip
        if biases is not None:
            total += tl.load(biases + expert * OUTPUTS + columns, columns < OUTPUTS, 0.0).to(tl.float32)[
                None, :
            ]
        inside = (pairs[:, None] < pair_count) & (columns[None, :] < OUTPUTS)
        tl.store(output + pairs[:, None] * OUTPUTS + columns[None, :], total, inside)


@triton.jit(do_not_specialize=["row_count"])
def mix_pairs(
    output, inputs, shares, row_count,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each token's weighted sum of its pairs' rows, in the order of its choices."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(CHOICES):
        pairs = rows * CHOICES + choice
        share = tl.load(shares + pairs, rows < row_count, 0.0).to(tl.float32)
        total += share * tl.load(inputs + pairs * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(output + rows * WIDTH + columns, total, inside)


@triton.jit(do_not_specialize=["row_count"])
def norm(
    output, inputs, weight, bias, row_count, epsilon,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, OFFSET: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """RMSNorm, or with `CENTRED` LayerNorm, scaled by `OFFSET + weight`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    states = tl.load(inputs + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    if CENTRED:
        states = tl.where(inside, states - tl.sum(states, 1)[:, None] / WIDTH, 0.0)
    states *= tl.rsqrt(tl.sum(states * states, 1) / WIDTH + epsilon)[:, None]
    if weight is not None:
        states *= tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET
    if bias is not None:
        states += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(output + rows * WIDTH + columns, states, inside)


@triton.jit(do_not_specialize=["row_count"])
def rotary(
    output, inputs, cos, sin, row_count, head_stride, token_stride, feature_stride,
    cos_token_stride, cos_stride, sin_token_stride, sin_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TABLE: tl.constexpr, TURNED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is a head of a token. Of its first `TURNED` features, each pairs with one in the other half."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, columns = rows // HEADS, tl.arange(0, COLUMNS)[None, :]
    inside = (rows < row_count) & (columns < WIDTH)
    is_turned = inside & (columns < TURNED)
    start = inputs + tokens * token_stride + rows % HEADS * head_stride
    own = tl.load(start + columns * feature_stride, inside, 0.0).to(tl.float32)
    other = tl.load(start + (columns + TURNED // 2) % TURNED * feature_stride, is_turned, 0.0).to(tl.float32)
    own *= tl.load(cos + tokens * cos_token_stride + columns % TABLE * cos_stride, is_turned, 1.0).to(
        tl.float32
    )
    other *= tl.load(sin + tokens * sin_token_stride + columns % TABLE * sin_stride, is_turned, 0.0).to(
        tl.float32
    )
    tl.store(
        output + rows * WIDTH + columns, tl.where(columns < TURNED // 2, own - other, own + other), inside
    )


@triton.jit
def _fill_block(
    cache, states, token_stride, head_stride, block, origin, head,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    features = tl.arange(0, COLUMNS)[None, :]
    is_new, is_copied = (origin >= 0) & (features < WIDTH), (origin < -1) & (features < WIDTH)
    new = tl.load(states + origin * token_stride + head * head_stride + features, is_new)
    slot = tl.maximum(-2 - origin, 0)
    source = (slot // BLOCK * HEADS + head) * BLOCK + slot % BLOCK
    copied = tl.load(cache + source * WIDTH + features, is_copied)
    target = (block * HEADS + head) * BLOCK + tl.arange(0, BLOCK)[:, None]
    found = tl.where(is_new, new.to(copied.dtype), copied)
    tl.store(cache + target * WIDTH + features, found, is_new | is_copied)


@triton.jit
def write_cache(
    keys, values, key, value, blocks, origins,
    key_token_stride, key_head_stride, value_token_stride, value_head_stride,
    KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_COLUMNS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program fills one head of one block, from the origins that `PassLayout` describes."""
    index, head = tl.program_id(0), tl.program_id(1)
    block = tl.load(blocks + index)
    if block >= 0:
        origin = tl.load(origins + index * BLOCK + tl.arange(0, BLOCK))[:, None]
        _fill_block(
            keys, key, key_token_stride, key_head_stride, block, origin, head,
            KEY_HEADS, KEY_WIDTH, KEY_COLUMNS, BLOCK,
        )  # fmt: skip
        _fill_block(
            values, value, value_token_stride, value_head_stride, block, origin, head,
            KEY_HEADS, VALUE_WIDTH, VALUE_COLUMNS, BLOCK,
        )  # fmt: skip


@triton.jit
def attention(
    output, query, keys, values, sinks, places, before, remaining, table_starts, tables,
    token_stride, head_stride, scale,
    WINDOW: tl.constexpr, CAP: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_COLUMNS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Attention over the paged cache, for tokens of a prompt and sampled tokens alike.

    One program serves the `GROUP` query heads of one key head, for as many tokens of a run as fit in its
    `ROWS`. It takes the keys in steps that begin at multiples of `STEP`. A step that a token cannot see
    multiplies its sums by one and adds zero, so the token's bits are the same in any tile.
    """
    first, key_head = tl.program_id(0), tl.program_id(1)
    TOKENS: tl.constexpr = ROWS // GROUP
    if tl.load(before + first) % TOKENS == 0:
        count = tl.minimum(tl.load(remaining + first).to(tl.int32), TOKENS)
        place = tl.load(places + first).to(tl.int32)
        table = tables + tl.load(table_starts + first)
        token = tl.arange(0, ROWS) // GROUP
        head = key_head * GROUP + tl.arange(0, ROWS) % GROUP
        is_used = (token < count)[:, None]
        key_features, value_features = tl.arange(0, KEY_COLUMNS), tl.arange(0, VALUE_COLUMNS)
        queries = query + ((first + token) * token_stride + head * head_stride)[:, None]
        queries = tl.load(queries + key_features[None, :], is_used & (key_features[None, :] < KEY_WIDTH), 0.0)
        queries = queries.to(keys.dtype.element_ty)

        weighted = tl.zeros((ROWS, VALUE_COLUMNS), tl.float32)
        if sinks is not None:  # A key that every token sees, whose value is zero.
            peak = tl.load(sinks + head).to(tl.float32)
            total = tl.full((ROWS,), 1.0, tl.float32)
        else:
            peak = tl.full((ROWS,), -1e30, tl.float32)  # Finite, since infinity less infinity is NaN.
            total = tl.zeros((ROWS,), tl.float32)
        begin = 0
        if WINDOW > 0:
            begin = tl.maximum(place + 1 - WINDOW, 0) // STEP * STEP
        for start in range(begin, place + count, STEP):
            key_places = start + tl.arange(0, STEP)
            slots = (tl.load(table + start // BLOCK) * KEY_HEADS + key_head) * BLOCK + key_places % BLOCK
            is_written = key_places < place + count  # The rest may hold anything.
            step_keys = tl.load(
                keys + slots[None, :] * KEY_WIDTH + key_features[:, None],
                is_written[None, :] & (key_features[:, None] < KEY_WIDTH),
                0.0,
            )
            scores = tl.dot(queries, step_keys, input_precision="ieee") * scale
            if CAP > 0:
                scores = CAP - 2 * CAP / (tl.exp(tl.minimum(scores * (2 / CAP), 80.0)) + 1)  # With tanh.
            distance = (place + token)[:, None] - key_places[None, :]
            is_seen = distance >= 0
            if WINDOW > 0:
                is_seen &= distance < WINDOW
            scores = tl.where(is_seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shrink, shares = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
            peak, total = new_peak, total * shrink + tl.sum(shares, 1)
            step_values = tl.load(
                values + slots[:, None] * VALUE_WIDTH + value_features[None, :],
                is_written[:, None] & (value_features[None, :] < VALUE_WIDTH),
                0.0,
            )
            weighted *= shrink[:, None]
            weighted = tl.dot(shares.to(step_values.dtype), step_values, weighted, input_precision="ieee")

        targets = output + ((first + token) * (KEY_HEADS * GROUP) + head)[:, None] * VALUE_WIDTH
        weighted /= tl.where(total == 0, 1.0, total)[:, None]  # Padding has seen no key.
        is_stored = is_used & (value_features[None, :] < VALUE_WIDTH)
        tl.store(targets + value_features[None, :], weighted, is_stored)
