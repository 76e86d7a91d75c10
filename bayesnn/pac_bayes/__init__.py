"""PAC-Bayes risk certificates, and the objective that tightens them."""

from typing import TYPE_CHECKING

from bayesnn._lazy import exports

# Imported on first use, as the command line reads the default deltas before it loads torch.
_EXPORTS = {
    "bounds": ["kl_inverse", "risk_bound"],
    "certificate": ["Certificate", "certify"],
    "objective": ["PACBayesLoss"],
}
__getattr__ = exports(__name__, _EXPORTS)

if TYPE_CHECKING:
    from bayesnn.pac_bayes.bounds import kl_inverse, risk_bound
    from bayesnn.pac_bayes.certificate import Certificate, certify
    from bayesnn.pac_bayes.objective import PACBayesLoss

__all__ = ["Certificate", "PACBayesLoss", "certify", "kl_inverse", "risk_bound"]
