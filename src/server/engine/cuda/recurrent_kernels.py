"""Triton kernels for recurrent layers.

One program takes a whole strand token by token, so a token's bits are the same wherever its strand began.
"""

import triton
import triton.language as tl


@triton.jit
def convolution(
    output, inputs, weight, bias, saved, lengths, sources, targets, token_stride,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A slot of `saved` holds the last `TAPS - 1` inputs."""
    first = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + first).to(tl.int32)
    if length > 0:
        channels, taps = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, ROWS)[:, None]
        columns, is_used = channels[None, :], (taps < TAPS) & (channels[None, :] < WIDTH)
        weights = tl.load(weight + columns * TAPS + taps, is_used, 0.0).to(tl.float32)
        source = tl.load(sources + first)
        for token in range(length):
            places = token + taps - (TAPS - 1)
            old = saved + (source * (TAPS - 1) + token + taps) * WIDTH + columns
            new = tl.load(inputs + (first + places) * token_stride + columns, is_used & (places >= 0), 0.0)
            window = tl.where(places >= 0, new.to(tl.float32), tl.load(old, is_used & (places < 0), 0.0))
            total = tl.sum(window * weights, 0)
            if bias is not None:
                total += tl.load(bias + channels, channels < WIDTH, 0.0).to(tl.float32)
            if SILU:
                total *= tl.sigmoid(total)
            tl.store(output + (first + token) * WIDTH + channels, total, channels < WIDTH)
            target = tl.load(targets + first + token)
            if target >= 0:
                tl.debug_barrier()  # The target may be the source, which other threads have to read first.
                tl.store(
                    saved + (target * (TAPS - 1) + taps - 1) * WIDTH + columns, window, is_used & (taps > 0)
                )


@triton.jit
def scan(
    output, query, key, value, log_decay, rate, saved, lengths, sources, targets,
    query_stride, key_stride, value_stride, epsilon, scale,
    IS_DELTA: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program holds some columns of one head's state, which no other column affects."""
    first, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = tl.load(lengths + first).to(tl.int32)
    if length > 0:
        rows, columns = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        is_row, is_column = rows < KEY_WIDTH, columns < VALUE_WIDTH
        tile = saved + (head * KEY_WIDTH + rows[:, None]) * VALUE_WIDTH + columns[None, :]
        is_used, key_places = is_row[:, None] & is_column[None, :], head // GROUP * KEY_WIDTH + rows
        SLOT: tl.constexpr = HEADS * KEY_WIDTH * VALUE_WIDTH
        state = tl.load(tile + tl.load(sources + first) * SLOT, is_used, 0.0)
        for step in range(length):
            token = first + step
            queries = tl.load(query + token * query_stride + key_places, is_row, 0.0).to(tl.float32)
            keys = tl.load(key + token * key_stride + key_places, is_row, 0.0).to(tl.float32)
            values = tl.load(value + token * value_stride + head * VALUE_WIDTH + columns, is_column, 0.0)
            values = values.to(tl.float32)
            state *= tl.exp(tl.load(log_decay + token * HEADS + head).to(tl.float32))
            if IS_DELTA:
                queries *= tl.rsqrt(tl.sum(queries * queries, 0) + epsilon) * scale
                keys *= tl.rsqrt(tl.sum(keys * keys, 0) + epsilon)
                values -= tl.sum(state * keys[:, None], 0)
            values *= tl.load(rate + token * HEADS + head).to(tl.float32)
            state += keys[:, None] * values[None, :]
            read = tl.sum(state * queries[:, None], 0)
            tl.store(output + (token * HEADS + head) * VALUE_WIDTH + columns, read, is_column)
            target = tl.load(targets + token)
            if target >= 0:
                tl.debug_barrier()
                tl.store(tile + target * SLOT, state, is_used)


@triton.jit(do_not_specialize=["row_count"])
def gated_norm(
    output, inputs, gate, weight, row_count, gate_stride, epsilon,
    GATE_FIRST: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """RMSNorm, with a product by `silu(gate)` before or after it. A row is one of a token's `GROUPS`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside, features = (rows < row_count) & (columns < WIDTH), rows % GROUPS * WIDTH + columns
    states = tl.load(inputs + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + rows // GROUPS * gate_stride + features, inside, 0.0).to(tl.float32)
    gated = states * gates * tl.sigmoid(gates)
    if GATE_FIRST:
        states = gated
    gated *= tl.rsqrt(tl.sum(states * states, 1) / WIDTH + epsilon)[:, None]
    gated *= tl.load(weight + features, inside, 0.0).to(tl.float32)
    tl.store(output + rows * WIDTH + columns, gated, inside)
