"""PCL-Reasoner's data pipeline. Each step goes from files to a file, and can be killed and run again."""

from anabranch.offline.filtering import filter_traces
from anabranch.offline.rows import Tally
from anabranch.offline.sampling import sample
from anabranch.offline.selection import select
from anabranch.offline.settings import Verification
from anabranch.offline.verification import verify

__all__ = ["Tally", "Verification", "filter_traces", "sample", "select", "verify"]
