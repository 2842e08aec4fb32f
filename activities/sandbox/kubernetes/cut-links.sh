# shellcheck shell=bash
# Takes a pod's interfaces down, with whatever the task's image has. The sandbox lacks the capability to bring them up.
# It always succeeds: probe-network.sh finds out whether the network is off, by this or by a NetworkPolicy.

# A webhook may have put the pod on the node's own network.
[[ $POD_IP != "$NODE_IP" ]] || exit 0

# 35092 is SIOCSIFFLAGS, here with no flag set.
for path in /sys/class/net/*/; do
  link=${path%/} link=${link##*/}
  [[ $link == lo ]] || ip link set "$link" down ||
    perl -e 'socket(S, 2, 2, 0) and ioctl(S, 35092, $r = pack("a40", shift)) or exit 1' "$link" ||
    python3 -c 'import fcntl, socket, sys; fcntl.ioctl(socket.socket(), 35092, sys.argv[1].encode().ljust(40, bytes(1)))' "$link"
done
exit 0
