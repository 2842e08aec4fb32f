"""The `trialflow` settings among miles's arguments, and what credit needs of the others."""

import dataclasses
import os
from typing import Any

from .._adapter import Settings, read_settings

FLAGS = "--use-opd --opd-type sglang --custom-reward-post-process-path trialflow.miles.add_credit"


def settings_of(args: Any) -> Settings:
    settings = read_settings(getattr(args, "trialflow", None), ("url", "request", "from_row", "credit_mode"))
    if settings.url is None and "TRIALFLOW_URL" not in os.environ:
        return dataclasses.replace(settings, url=os.environ.get("AGENT_SERVER_URL"))
    return settings


def trains_on_credit(args: Any) -> bool:
    """`credit_mode` has no default here, because `request.credit` alone only reports credit."""
    return "credit_mode" in (getattr(args, "trialflow", None) or {})


def check_arguments(args: Any) -> None:
    """Raises if credit would not arrive, or would take the place of something else."""
    from miles.utils.multi_lora import is_multi_lora_enabled

    hook = args.custom_reward_post_process_path or ""
    if args.opd_type == "megatron" or args.opd_teacher_urls or "on_policy_distillation" in hook:
        raise ValueError("trialflow.credit_mode uses distillation's term, so the run cannot have a teacher.")
    if not (args.use_opd and hook):
        raise ValueError(f"trialflow.credit_mode needs these arguments: {FLAGS}")
    if args.opd_kl_coef == 0:
        raise ValueError("--opd-kl-coef 0 would drop the credit. Leave it out, and set credit's lambda.")
    if is_multi_lora_enabled(args):
        raise ValueError("trialflow.credit_mode cannot be used with multi-LoRA: its hook is told no groups.")
