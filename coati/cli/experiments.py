from collections.abc import Callable, Sequence

from coati.cli.command import Command, Launcher
from coati.config.experiments import ReportConfig, SweepConfig
from coati.config.options import Options


def _report(config: ReportConfig) -> str:
    from coati.tools.report import report

    return str(report(config))


def _sweep(config: SweepConfig, parse: Callable[[Sequence[str]], Options]) -> str:
    from coati.tools.sweep import sweep

    return sweep(config, parse)


COMMANDS = {"report": Command(ReportConfig, _report), "sweep": Launcher(SweepConfig, _sweep)}
