"""Plants faults in a compiled kernel. Each function yields the kernel once for every place that its fault can have."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from .parsing import Instruction


def drop_waits(kernel, barrier):
    """Drops, in turn, each wait whose line of Python names `barrier`."""
    for index, wait in _find(kernel, "mbarrier.try_wait"):
        if barrier in wait.source.text:
            yield _replace(kernel, index, [Instruction("mov.pred", (wait.operands[0], 1), None, wait.source)])


def drop(kernel, opcode):
    for index, found in _find(kernel, opcode):
        yield _replace(kernel, index, [Instruction("bra", (index + 1,), None, found.source)])


def release_early(kernel):
    """The wait for a wgmma moves past the arrival that follows it, which frees the wgmma's operand."""
    instructions = kernel.program.instructions
    for index, wait in _find(kernel, "wgmma.wait_group"):
        end = next(later for later, _ in _find(kernel, "mbarrier.arrive", "bra") if later > index) + 1
        if instructions[end - 1].opcode.startswith("mbarrier"):
            # Work on the wgmma's results stays behind the wait.
            between = instructions[index + 1 : end]
            results_used = _dependents(between, _accumulators(instructions[:index]))
            others = [one for one in between if one not in results_used]
            yield _replace(kernel, index, [*others, wait, *results_used])


def unswizzle(kernel):
    """Unswizzles, in turn, each TMA descriptor of a pool, which has more dimensions than the rows have."""
    call = r"(@mosaic_gpu_init_tma_desc\(ptr %\d+, ptr %\d+, i64 \d+, i64 [45], ptr %\d+, ptr %\d+, i64) 128"
    for found in re.finditer(call, kernel.launch_code):
        yield dataclasses.replace(kernel, launch_code=kernel.launch_code.replace(found[0], f"{found[1]} 16"))


def launch_with_fewer_registers(kernel):
    yield dataclasses.replace(kernel, num_registers=kernel.num_registers - 8)


def wait_for_less(kernel):
    """Each wait for `cp.async` copies, in turn, leaves one more group running."""
    for index, wait in _find(kernel, "cp.async.wait_group"):
        yield _replace(kernel, index, [dataclasses.replace(wait, operands=(wait.operands[0] + 1,))])


def drop_barriers(kernel):
    """Drops each of the kernel's own barriers. The first is Mosaic's, and comes before any use of shared memory."""
    return list(drop(kernel, "bar.sync"))[1:]


def flip_a_matrix(kernel):
    """The first `ldmatrix` transposes if it didn't, and the other way round."""
    for index, load in _find(kernel, "ldmatrix")[:1]:
        opcode = load.opcode.replace(".shared", ".trans.shared").replace(".trans.trans", "")
        yield _replace(kernel, index, [dataclasses.replace(load, opcode=opcode)])


def swap_fragments(kernel):
    """The first `mma.sync` takes the halves of its right operand in the wrong order."""
    for index, product in _find(kernel, "mma.sync")[:1]:
        sums, left, right, addends = product.operands
        yield _replace(kernel, index, [dataclasses.replace(product, operands=(sums, left, right[::-1], addends))])


class Plant(NamedTuple):
    plant: Callable
    symptom: str  # a pattern for what is found


_WRONG_RESULTS = "values differ|are off by|NaN in other places"
IN_PORTABLE_KERNELS = {
    "a dropped wait for copies": Plant(functools.partial(drop, opcode="cp.async.wait_group"), "still filling"),
    "a wait for too few copies": Plant(wait_for_less, "still filling"),
    "a dropped barrier": Plant(drop_barriers, "with no barrier between"),
    "a matrix that is loaded the wrong way round": Plant(flip_a_matrix, _WRONG_RESULTS),
    "fragments in the wrong order": Plant(swap_fragments, _WRONG_RESULTS),
}


def missed_in_portable_kernel(kernel, fault_with):
    """Yields each fault's name, the number of its places, and what was found where that isn't its symptom.

    `fault_with(kernel)` returns what is found when that kernel takes the sound one's place.
    """
    for name, (plant, symptom) in IN_PORTABLE_KERNELS.items():
        found = [str(fault_with(faulty)) for faulty in plant(kernel)]
        yield name, len(found), [message for message in found if not re.search(symptom, message)]


def assert_none_missed(reports):
    assert [name for name, *_ in reports] == list(IN_PORTABLE_KERNELS)
    assert all(num_places and not missed for _, num_places, missed in reports), reports


def _find(kernel, *prefixes):
    return [(index, one) for index, one in enumerate(kernel.program.instructions) if one.opcode.startswith(prefixes)]


def _replace(kernel, start, replacements):
    instructions = list(kernel.program.instructions)
    instructions[start : start + len(replacements)] = replacements
    return dataclasses.replace(kernel, program=dataclasses.replace(kernel.program, instructions=tuple(instructions)))


def _accumulators(instructions):
    """Returns the registers that hold wgmmas' results, or copies of them."""
    names = set()
    for one in instructions:
        if one.opcode.startswith("wgmma.mma_async") or (one.opcode.startswith("mov") and one.operands[1] in names):
            names.update(_registers(one.operands[0]))
    return names


def _dependents(instructions, names):
    found = []
    for one in instructions:
        if names & _registers((one.operands[1:], one.guard)):
            found.append(one)
            names = names | _registers(one.operands[0])
    return found


def _registers(operands):
    return set(re.findall(r"%\w+", str(operands)))
