"""Record a computation once, and run it again on new inputs without Python's modules or autograd."""

from backbones.kernels.tape.graph import Graph
from backbones.kernels.tape.recording import Unrepeatable, refuse_recording, run_compiled
from backbones.kernels.tape.replay import Tape

__all__ = ["Graph", "Tape", "Unrepeatable", "refuse_recording", "run_compiled"]
