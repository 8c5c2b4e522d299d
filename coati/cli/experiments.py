from coati.cli.command import Command
from coati.config.experiments import ReportConfig, SweepConfig


def _report(config: ReportConfig) -> str:
    from coati.tools.report import report

    return str(report(config))


def _sweep(config: SweepConfig) -> str:
    from coati.cli.parser import parse
    from coati.tools.sweep import sweep

    return sweep(config, lambda arguments: parse(arguments)[1])


COMMANDS = {"report": Command(ReportConfig, _report), "sweep": Command(SweepConfig, _sweep)}
