#!/bin/sh
# Serves one connection: a length, a time limit and a script in; its output and status out.
read -r size seconds
timeout -k 2 "$seconds" bash -e -o pipefail -c "$(/busybox head -c "$size")" </dev/null 2>&1
printf '\n@@exit %d@@\n' $?
