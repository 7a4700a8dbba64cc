"""Small batched torch envs with known answers. `make_env("tdmarl/NAME")` builds them."""

from tdmarl.tasks._lifeboat import Lifeboat
from tdmarl.tasks._traffic_junction import TrafficJunction

_BY_NAME = {"lifeboat": Lifeboat, "traffic_junction": TrafficJunction}

__all__: list[str] = []
