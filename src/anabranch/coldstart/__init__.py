"""Demonstrations that teach the format: asked of a teacher, stitched from ordinary solutions, or checked in a file."""

from anabranch.coldstart.checks import CheckReport
from anabranch.coldstart.pipeline import ColdStart, Method, check, coldstart
from anabranch.coldstart.stitch import StitchReport

__all__ = ["CheckReport", "ColdStart", "Method", "StitchReport", "check", "coldstart"]
