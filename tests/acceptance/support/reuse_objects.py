"""A compiler launcher for the tests of installation: reuse_objects.py BUILD COMPILER ARGUMENT...

Compiling gloam takes many minutes, and pip does it in a new folder, where ccache is no help. So this copies each object
from BUILD, a finished build of the same sources. Only the source that differs in a wheel is really compiled.
"""

import os
import shutil
import sys
from pathlib import Path

build, *command = sys.argv[1:]
if any(word.startswith("-DGLOAM_PYTHON") for word in command):
    os.execvp(command[0], command)
output = command[command.index("-o") + 1]
shutil.copyfile(Path(build, output), output)
