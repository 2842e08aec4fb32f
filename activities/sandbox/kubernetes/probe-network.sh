# shellcheck shell=bash
# Names each of the cluster's own services that answers this pod. Where packets are dropped it hangs, until its timeout.
exec 2>/dev/null

{ : <>"/dev/tcp/$KUBERNETES_SERVICE_HOST/$KUBERNETES_SERVICE_PORT" && echo 'the API server'; } &

# The query asks for the name servers of the root. Any answer will do.
while read -r key server _; do
  [[ $key == nameserver ]] || continue
  { printf 'tf\1\0\0\1\0\0\0\0\0\0\0\0\2\0\1' >&3 && read -r -n 1 -u 3 _ && echo "the name server $server"; } 3<>"/dev/udp/$server/53" &
done </etc/resolv.conf
wait
