import os
import sys

from observe import see

see(package_imported_by=os.environ["LOCAL_RANK"], arguments=sys.argv[1:])
