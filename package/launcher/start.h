/* Starts the bundled Python through the bundled ld.so, so that nothing of the host's is needed. */
#pragma once
#define _GNU_SOURCE

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CANNOT_START 126
/* Searched after the bundle, for the modules that look up users in LDAP and the like. */
#define HOST_LIBRARIES "/usr/lib64:/lib64"
/* sitecustomize.py takes this off again, so a command that cmtrace starts has the variable. */
#define HIDDEN "CMTRACE_HIDDEN_"

extern char **environ;

__attribute__((format(printf, 1, 2))) static char *format(const char *pattern, ...)
{
	char *text;
	va_list values;

	va_start(values, pattern);
	if (vasprintf(&text, pattern, values) < 0) {
		fputs("cmtrace: out of memory\n", stderr);
		exit(CANNOT_START);
	}
	va_end(values);
	return text;
}

_Noreturn static void fail(const char *message)
{
	fprintf(stderr, "cmtrace: %s\n", message);
	exit(CANNOT_START);
}

static bool starts_with(const char *text, const char *start)
{
	return strncmp(text, start, strlen(start)) == 0;
}

/* These name code that was built for the host's C library. */
static void hide_loader_variables(void)
{
	for (char **entry = environ; *entry; entry++)
		if (starts_with(*entry, "LD_") || starts_with(*entry, "GCONV_PATH=") ||
		    starts_with(*entry, HIDDEN))
			*entry = format(HIDDEN "%s", *entry);
}

/* Runs `python ARGUMENTS`, or with `as_cmtrace`, `python -m cmtrace ARGUMENTS`. */
_Noreturn static void start(const char *bundle, bool as_cmtrace, int argc, char **argv)
{
	/* ld.so is called cmtrace, as a process takes its name from the file that it runs. */
	char *loader = format("%s/libexec/cmtrace", bundle);
	char *first[] = {
		"cmtrace", "--inhibit-cache",
		"--library-path", format("%s/lib:" HOST_LIBRARIES, bundle),
		"--argv0", format("%s/bin/python3", bundle),
		format("%s/libexec/python", bundle), "-IB",
		"-m", "cmtrace",
	};
	size_t count = sizeof(first) / sizeof(*first) - (as_cmtrace ? 0 : 2);
	char *command[count + argc + 1];

	memcpy(command, first, count * sizeof(*first));
	for (int i = 1; i < argc; i++)
		command[count++] = argv[i];
	command[count] = NULL;

	hide_loader_variables();
	execv(loader, command);
	fail(format("cannot run %s (%s): check that programs may run there", loader,
		    strerror(errno)));
}
