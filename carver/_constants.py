"""The numbers of the cost model that no datasheet gives."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Constants:
    """In clocks, unless named otherwise. docs/cost-model.md says which of them benchmarks/fit.py has fitted.

    Their names are keys in the files of users' own GPUs, so one that the model drops must still be read there.
    """

    launch_us: float = 1.87
    dependent_launch_us: float = 0.969
    block_start: float = 2450
    cluster_sum: float = 313
    epilogue_per_sum: float = 0.145
    remote_per_sum: float = 0.16
    staging_per_sum: float = 0.03
    bulk_store_per_sum: float = 0.08
    pairing: float = 500
    memory_latency: float = 734
    slot_transfer: float = 1.2  # the latency of a large slot, over its bytes' time at the L2's rate
    memory_efficiency: float = 0.99
    shortest_wgmma: float = 4.41
    issue_efficiency: float = 0.554
    lone_warp_per_instruction: float = 2.67
    chunk_latency: float = 63.5
    step_instructions: float = 22.4
    barrier_latency: float = 13.1
    # How much of one more block lands on the busiest SM when it has room to spare: with at most one block an SM, the
    # same in clusters, and with more blocks, which let the next kernel in at their start.
    crowding: float = 0.144
    cluster_crowding: float = 0.0673
    crowding_when_early: float = 0.556
    crowding_after_sorting: float = 0.67  # by a prepass, whose few large blocks hold some SMs
    crowding_after_copy: float = 0.12  # what a prepass that aligns the tokens adds to those
    crowding_in_threes: float = 0.25  # in clusters of three, which land less evenly than those of an even size
    crowding_when_split: float = 0.1  # and what it adds if TMA spends the whole step on rows that begin no line
    straggling: float = 0.884  # the share of that extra work that runs after the others have left the memory idle
    overlapped_start: float = 0.244  # the share of a block's start that is left if it runs beside the previous kernel
    last_expert_block: float = 0.446  # the share of a block that ends alone, when the blocks differ in length
    longest_expert_block: float = 1.25  # how much slower that is if all run at once, and the shorter take the memory
    few_expert_tiles: float = 0.05  # by how much the memory is slower if no SM has a second tile to even out their ends
    expert_start: float = 1120  # to read the offsets
    prepass_latency: float = 1900
    early_sorting: float = 0.27  # the share of that which is left if it can read its indices beside the kernel before
    sorting_per_element: float = 0.18
    gathering_per_element: float = 0.06
    sorting_in_block: float = 0.008  # for each element, when a block sorts its own tokens
    shifted_byte: float = 2  # the L2's time for a byte that cp.async brings from within a line, over one of TMA's
    shifted_start: float = 700  # for the warps that multiply to start the first copies themselves
    staged_start: float = 750  # and to gather or compute the first tokens
    staged_latency: float = 2.2  # of such loads of tokens, which queue behind the weights, over the memory's
    split_line: float = 0.8  # what it adds to TMA's time if every row begins within a line
    split_sector: float = 1.1  # and what more if every other row begins within a sector
    split_tokens: float = 64  # The weights wait behind such tokens, but only half as long in a tile of this many.
    shifted_beside_memory: float = 0.3  # the share of what shifted tokens add to the L2's time, for which they wait
    shifted_chains: float = 0.8  # the share of a lone warp's time that is left if four tiles use each shifted token
    promotion_exposed: float = 2.9  # for each sum, during which the warpgroup has no instruction in flight
    stalls_when_shared: float = 0.5  # the share of those, and of a chunk's latency, if there are no fragments to load
    issue_beside_wgmma: float = 0.1  # the share of the other instructions' time for which the tensor cores stand still
    empty_row: float = 8  # for TMA to write zeros to a line of 128 bytes, past an operand's last row
    exposed_step: float = 0.14  # the share of a step that the memory cannot overlap, at the start and the end
    l2_beside_memory: float = 0.13  # the share of the L2's time that adds to the memory's
    rereading: float = 0.065  # by how much the memory is slower if several tiles ask for the same weights
    resource_sharpness: float = 3.99
    sharpness: float = 3.2  # of the maximum over resources: they overlap, but not perfectly


# No more than the whole can be reached, or be left.
_SHARES = (
    "memory_efficiency",
    "issue_efficiency",
    "crowding",
    "cluster_crowding",
    "crowding_when_early",
    "crowding_after_sorting",
    "crowding_after_copy",
    "crowding_in_threes",
    "crowding_when_split",
    "early_sorting",
    "shifted_chains",
    "shifted_beside_memory",
    "overlapped_start",
    "last_expert_block",
    "issue_beside_wgmma",
    "stalls_when_shared",
)
_WIDEST = 16


def range_of(name: str) -> tuple[float, float]:
    """Return the least and the most that a constant can be on any GPU."""
    usual = getattr(Constants, name)
    if name.endswith("sharpness"):  # Under 1 a maximum would exceed the sum, and far above this it overflows.
        return 1, _WIDEST
    return float(f"{usual / _WIDEST:.1g}"), 1 if name in _SHARES else float(f"{usual * _WIDEST:.1g}")
