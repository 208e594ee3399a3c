"""Cut-down definitions of KEDA's and the Prometheus Operator's resources.

They hold only fields that the real ones have, and the API server refuses any other.
"""

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TEXTS = {"type": "object", "additionalProperties": TEXT}


def _object(optional=None, **required):
    return {"type": "object", "required": [*required], "properties": required | (optional or {})}


def _list(items):
    return {"type": "array", "minItems": 1, "items": items}


def _crd(group, version, kind, spec):
    plural, schema = f"{kind.lower()}s", {"openAPIV3Schema": _object(spec=spec)}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


_RABBITMQ = _object(
    dict.fromkeys(("excludeUnacknowledged", "useRegex", "operation", "pageSize"), TEXT)
    | {"protocol": TEXT | {"enum": ["auto", "amqp", "http"]}},
    queueName=TEXT,
    mode=TEXT | {"enum": ["QueueLength", "MessageRate"]},
    value=TEXT | {"pattern": "^[0-9.]+$"},
)
_BEHAVIOR = _object(scaleDown=_object(stabilizationWindowSeconds=NUMBER))
_SCALED_OBJECT = _object(
    {
        "minReplicaCount": NUMBER,
        "maxReplicaCount": NUMBER,
        "advanced": _object(horizontalPodAutoscalerConfig=_object(behavior=_BEHAVIOR)),
    },
    scaleTargetRef=_object(name=TEXT),
    triggers=_list(_object(type=TEXT, metadata=_RABBITMQ, authenticationRef=_object(name=TEXT))),
)
_AUTHENTICATION = _object(secretTargetRef=_list(_object(parameter=TEXT, name=TEXT, key=TEXT)))
_MONITOR = _object(
    selector=_object(matchLabels=TEXTS),
    endpoints=_list(_object({"path": TEXT, "interval": TEXT}, port=TEXT)),
)
_RULE = _object({"for": TEXT, "labels": TEXTS, "annotations": TEXTS}, alert=TEXT, expr=TEXT)
_RULES = _object(groups=_list(_object(name=TEXT, rules=_list(_RULE))))

CRDS = [
    _crd("keda.sh", "v1alpha1", "ScaledObject", _SCALED_OBJECT),
    _crd("keda.sh", "v1alpha1", "TriggerAuthentication", _AUTHENTICATION),
    _crd("monitoring.coreos.com", "v1", "ServiceMonitor", _MONITOR),
    _crd("monitoring.coreos.com", "v1", "PrometheusRule", _RULES),
]
