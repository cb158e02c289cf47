"""Graph passes: the registry, the matcher, the pass manager, and one pass a file."""

from autodeploy.transforms.job import Job
from autodeploy.transforms.manager import Pipeline
from autodeploy.transforms.matcher import Decline
from autodeploy.transforms.registry import PassOptions, Stage, register_pass
from autodeploy.transforms.report import Report

__all__ = ["Decline", "Job", "PassOptions", "Pipeline", "Report", "Stage", "register_pass"]
