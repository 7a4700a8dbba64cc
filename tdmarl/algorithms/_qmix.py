"""QMIX. Rashid et al., 2018."""

from torch import nn

from tdmarl.algorithms._vdn import VDN
from tdmarl.comm_models import QMix


class QMIX(VDN):
    """`VDN` with a monotonic mixer, whose weights depend on the state, in the place of the sum."""

    central = True
    lean = True

    def build_mixer(self) -> nn.Module:
        return QMix(
            self.env,
            self.group,
            inputs=self.critic_input,
            normalize_observation=self.normalize_observation,
            encoder=self.encoders,
        )
