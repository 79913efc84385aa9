import sys

from observe import see

from .cli import main

see(name=__name__, spec=__spec__.name, package=__package__, file=__file__, argv=sys.argv, path=sys.path)
main()
see(after=True)
