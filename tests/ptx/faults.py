"""Plants faults in a compiled kernel. Each function yields the kernel once for every place that its fault can have."""

import dataclasses
import re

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
