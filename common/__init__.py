"""What the training scripts share.

A name or a module with a leading underscore is internal to this package, and may change.
"""

import sys

from common._moved import MovedModules

sys.meta_path.insert(0, MovedModules())
