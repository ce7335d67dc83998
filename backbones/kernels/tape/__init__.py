"""Record a computation on the CPU once, and run it again on new inputs without Python's modules or autograd."""

from backbones.kernels.tape.recording import Unrepeatable, refuse_recording, run_compiled
from backbones.kernels.tape.replay import Tape

__all__ = ["Tape", "Unrepeatable", "refuse_recording", "run_compiled"]
