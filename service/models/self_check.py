"""The self-check that a model must pass on the serving engines before it is used for detection."""

from crowncount.engines.model import Model
from crowncount.errors import BadModel, EngineError
from crowncount.service.processes.engine_client import EngineClient


async def run_self_check(engine: EngineClient, model: Model) -> None:
    try:
        await engine.load_model(model)
    except (BadModel, EngineError) as error:
        raise BadModel(f"The model {model.name} fails its self-check. {error}") from error
