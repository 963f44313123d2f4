/* A bundle's bin/cmtrace and bin/python3. */
#include "start.h"

#include <libgen.h>
#include <sys/auxv.h>

int main(int argc, char **argv)
{
	char *run_as = (char *)getauxval(AT_EXECFN);
	/* A bundle in memory is mounted nowhere, so it has no other path than that in /proc. */
	char *self = starts_with(run_as, "/proc/") ? format("%s", run_as) : realpath(run_as, NULL);

	if (!self)
		fail(format("cannot find %s (%s): run it by its full path", run_as,
			    strerror(errno)));
	bool as_cmtrace = strcmp(strrchr(self, '/'), "/python3") != 0;
	start(dirname(dirname(self)), as_cmtrace, argc, argv);
}
