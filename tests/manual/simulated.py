"""The examples' simulated downloads, as in `from manual.simulated import relion`."""

from manual.running import ROOT

__path__ = [str(ROOT / "examples/simulated")]
