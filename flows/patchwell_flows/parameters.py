"""Checks a flow's parameters, and keeps URLs with passwords or tokens out of what Prefect stores."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from pydantic import BaseModel, WithJsonSchema

from patchwell.config.option_types import point_paths
from patchwell.config.options import FOLDERS, IN_SOURCE, Options, class_file, parse_options
from patchwell.config.sources import OWN_OPTIONS, Sources, parse_sources
from patchwell.errors import OptionError
from patchwell.fs.credentials import refuse_credentials
from patchwell.fs.paths import StrPath, without_local_scheme
from patchwell.fs.url import is_url
from patchwell_flows.schedule_defaults import with_schedule_defaults

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_WITHHELD = "<withheld: a URL with credentials>"


def _schema_without_defaults() -> dict[str, Any]:
    """Describe the options for the UI's form, which would send any default as a choice and overrule the stored one."""
    schema = Options.model_json_schema()
    for field in schema["properties"].values():
        field.pop("default", None)
    return schema


GivenOptions = Annotated[Options | Mapping[str, Any], WithJsonSchema(_schema_without_defaults())]
# The form would otherwise offer a choice between "str" and "path".
GivenPath = Annotated[str | Path, WithJsonSchema({"type": "string"})]
_ONE_SOURCE = {"type": "string", "title": "One source"}
_SOURCE_LIST = {
    "type": "array",
    "title": "Several sources",
    "items": {"anyOf": [{"type": "string"}, {"type": "object"}]},
}
GivenSources = Annotated[Sources, WithJsonSchema({"anyOf": [_ONE_SOURCE, _SOURCE_LIST]})]


class DatasetFlow(Flow[Arguments, Result]):
    """A flow that sends the server no credentials, and only those options that were given."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return super().serialize_parameters(_storable(parameters))


def dataset_flow(name: str) -> Callable[[Callable[Arguments, Result]], Flow[Arguments, Result]]:
    """Return a decorator that makes a function into the `DatasetFlow` of this name."""

    def decorate(function: Callable[Arguments, Result]) -> Flow[Arguments, Result]:
        # Prefect's own validation would log the parameters that it refuses, credentials and all.
        return DatasetFlow(function, name=name, persist_result=False, validate_parameters=False)

    return decorate


def is_scheduled() -> bool:
    """Whether a schedule started the current run."""
    run = _current_run()
    return run is not None and run.auto_scheduled


def options_of_schedule() -> dict[str, Any]:
    """Return the options that the current run has unchanged from its deployment, if that one has a schedule."""
    run = _current_run()
    if run is None or run.deployment_id is None:
        return {}
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment(run.deployment_id)
    if not deployment.schedules:
        return {}
    offered = deployment.parameters.get("options") or {}
    taken = run.parameters.get("options") or {}
    return {name: value for name, value in offered.items() if taken.get(name) == value}


def check_paths(**paths: StrPath | None) -> None:
    """Check a run's paths and URLs, each given under the name of its parameter.

    Raises:
        OptionError: A URL holds credentials, or a deployment was given a relative path.
    """
    _refuse_and_erase_credentials(paths)
    run = _current_run()
    if run is None or run.deployment_id is None:
        return
    for name, path in paths.items():
        if path is not None and _depends_on_working_folder(path):
            raise OptionError(
                f"{name}={str(path)!r}: a deployment would look for this where it is served, not where it was "
                "called; give an absolute path"
            )


def check_sources(given: Sources) -> None:
    """Check a flow's `source` parameter, with the options that each source of a list has to itself.

    Raises:
        OptionError: It is not valid, or `check_paths` refuses a path in it.
    """
    _refuse_and_erase_credentials(given)
    # This makes the paths absolute, so they are checked as they were given.
    parse_sources(given)
    entries: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for entry in entries:
        if isinstance(entry, Mapping):
            check_paths(source=entry["source"])
            _check_paths_in(parse_options({name: entry[name] for name in OWN_OPTIONS if name in entry}))
        else:
            check_paths(source=entry)


def checked_options(given: GivenOptions | None) -> Options:
    """Turn a flow's `options` parameter into the options of the current run.

    Raises:
        OptionError: An option is not valid, or `check_paths` refuses a path in it.
    """
    _refuse_and_erase_credentials(given)
    if isinstance(given, Options):
        options = given
    elif isinstance(given, Mapping | None):
        options = parse_options(given or {})
    else:
        raise OptionError('`options` is a mapping, such as {"patch": 96}')

    _check_paths_in(options)
    if is_scheduled():
        return with_schedule_defaults(options)
    return options


def _check_paths_in(options: Options) -> None:
    for _, path in point_paths(options.points):
        check_paths(points=path)
    labels_are_folder_names = str(options.labels).strip().lower() == FOLDERS
    check_paths(
        masks=options.masks,
        annotated=options.annotated,
        paired=options.paired,
        labels=None if labels_are_folder_names else options.labels,
        classes=class_file(options),
    )


def _depends_on_working_folder(path: StrPath) -> bool:
    text = without_local_scheme(str(path))
    return not (is_url(text) or text.startswith(IN_SOURCE) or Path(text).is_absolute())


def _current_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None


def _refuse_and_erase_credentials(value: Any) -> None:
    """Refuse credentials, and take them off the server, where `prefect deployment run` has stored them already."""
    try:
        _refuse_nested_credentials(value)
    except OptionError:
        context = FlowRunContext.get()
        if context and context.flow_run:
            run = context.flow_run
            with suppress(Exception):
                context.client.update_flow_run(run.id, parameters=_storable(run.parameters))
        raise


def _refuse_nested_credentials(value: Any) -> None:
    """Raise `OptionError` for a URL with credentials, also inside a list, a mapping or options."""
    value = _as_plain_value(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, str):
        refuse_credentials(value)
    elif isinstance(value, list | tuple):
        for element in value:
            _refuse_nested_credentials(element)


def _storable(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return flow parameters as the server may keep them."""
    storable = {}
    for name, value in parameters.items():
        try:
            _refuse_nested_credentials(value)
            storable[name] = _as_plain_value(value)
        except OptionError:
            storable[name] = _WITHHELD
    return storable


def _as_plain_value(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value
