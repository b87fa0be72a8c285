"""The secret that signs a user's webhooks."""

from crowncount.service.http.routes.access import Caller, ResponseModel, Service, create_store_router
from crowncount.service.tasks import webhooks

router = create_store_router("/v1/webhooks", "Jobs")


class WebhookSecret(ResponseModel):
    secret: str
    """Pass it to a Standard Webhooks library to verify messages."""


@router.get("/secret", summary="Read the secret that signs your webhooks")
def read_webhook_secret(actor: Caller, service: Service) -> WebhookSecret:
    return WebhookSecret(secret=webhooks.get_secret(service.store.database, actor.id))


@router.post("/secret", summary="Replace the secret that signs your webhooks")
def replace_webhook_secret(actor: Caller, service: Service) -> WebhookSecret:
    """Every attempt from now on is signed with the new secret."""
    return WebhookSecret(secret=webhooks.replace_secret(service.store.database, actor))
