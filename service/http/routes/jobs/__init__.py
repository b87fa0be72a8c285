"""The routes of survey jobs."""

from crowncount.service.http.routes.jobs import adaptations, checking, comparison, results, species, submission, viewing
from crowncount.service.http.routes.jobs.submission import resolve_stored_model

__all__ = ["resolve_stored_model", "routers"]

routers = [
    submission.router,
    submission.capacity_router,
    results.router,
    viewing.router,
    checking.router,
    comparison.router,
    species.job_router,
    species.router,
    adaptations.job_router,
    adaptations.router,
]
