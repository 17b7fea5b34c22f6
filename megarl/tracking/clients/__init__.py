"""Each tracker's own client, which is imported only when it is made."""

from collections.abc import Callable

from megarl.config.tracking import TrackingConfig
from megarl.tracking.clients.client import Client, Run
from megarl.tracking.clients.mlflow import Mlflow
from megarl.tracking.clients.tensorboard import Tensorboard
from megarl.tracking.clients.wandb import Wandb

CLIENTS: dict[str, Callable[[TrackingConfig, Run], Client]] = {
    "mlflow": Mlflow,
    "tensorboard": Tensorboard,
    "wandb": Wandb,
}
