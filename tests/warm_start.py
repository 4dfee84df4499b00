"""Make a forked worker act as the new Python that runs a user's script."""

import os
import sys
import threading

from reprokit.capture.script import entry, runner
from reprokit.worker import channel

channel.emit(os.getpid())
status = 1
try:
    os.chdir(os.environ.pop("WARM_START_FOLDER"))
    entry.start()
    runner.main()
    threading._shutdown()
    status = 0
except SystemExit as error:
    status = error.code if isinstance(error.code, int) else 1
finally:
    sys.stdout.flush()
    os._exit(status)
