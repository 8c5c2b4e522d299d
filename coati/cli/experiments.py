from coati.cli.command import Command
from coati.config.experiments import ReportConfig


def _report(config: ReportConfig) -> str:
    from coati.tools.report import report

    return str(report(config))


COMMANDS = {"report": Command(ReportConfig, _report)}
