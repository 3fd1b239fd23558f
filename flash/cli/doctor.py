"""`flash doctor`."""

from flash.display.output import print_json, say, table
from flash.hardware.health import examine


def show_findings(as_json: bool) -> bool:
    """Returns whether the machine is ready."""
    findings = list(examine())
    is_ready = all(finding.status != "problem" for finding in findings)
    if as_json:
        print_json({"ready": is_ready, "findings": [vars(finding) for finding in findings]})
    else:
        table((finding.status, finding.topic, finding.detail) for finding in findings)
        say("\nReady to train." if is_ready else "\nMend the problems above first.", "bold")
    return is_ready
