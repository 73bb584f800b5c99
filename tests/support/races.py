"""Turns on the Mosaic interpreter's race detection."""

from jax_runner.attention.kernels import mosaic
from jax_runner.attention.kernels.backends import CAN_INTERPRET_WGMMA


def detect_races():
    if not CAN_INTERPRET_WGMMA:
        return
    from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState

    # Registers have negative ids, which start again in each block while the record of accesses goes on. They belong to
    # one warpgroup and can't race.
    def unless_in_registers(check):
        def checked(state, thread, clock, buffer, *arguments, **options):
            if buffer.buffer_id >= 0:
                check(state, thread, clock, buffer, *arguments, **options)

        return checked

    for name in ("check_read", "check_write"):
        setattr(GPURaceDetectionState, name, unless_in_registers(getattr(GPURaceDetectionState, name)))
    mosaic.DETECT_RACES = True
