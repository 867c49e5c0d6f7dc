#!/bin/sh
# Passes a value to the runner and waits for its response. See control.go.
set -eu
case "${1-} $#" in
"checkpoint "[12] | "output "[12] | "load "[12]) ;;
*)
	echo 'usage: "$SHARDJOB_CTL" checkpoint|output|load [VALUE]    (without VALUE, reads standard input)' >&2
	exit 2
	;;
esac
PATH=/usr/bin:/bin:${PATH-}
dir=${0%/*}
if [ $# = 2 ]; then printf %s "$2"; else cat; fi >"$dir/$$.value"
mkfifo "$dir/$$.response"
exec 3<>"$dir/$$.response"
echo "$1 $$" >"$dir/requests"
read -r response <&3
[ "$response" = ok ] && exit
printf 'SHARDJOB_CTL: %s\n' "$response" >&2
exit 1
