import { expect, test } from '@jest/globals';
import { reachedFrom } from '../../../../activities/sandbox/kubernetes/network';
import { BASE_IMAGE } from '../../../support/base-image';
import { onCluster, podOf } from '../../../support/kubernetes';
import { eventually } from '../../../support/processes';
import { needsSandbox } from '../../../support/skip';
import { imageToml, outputOf, useHost } from '../harness';
import { NEVER, newNamespace, templateFile, withSandbox } from './support';

const OFFLINE = 'network_mode = "no-network"';

needsSandbox('kubernetes').describe('a sandbox without a network', () => {
  const host = useHost('kubernetes');
  const offline = () => host.spec({ 'task.toml': imageToml(OFFLINE) });
  const baseline = async () => ({
    namespace: await newNamespace({ 'pod-security.kubernetes.io/enforce': 'baseline' }),
  });

  test.concurrent(
    'reaches nothing that another does, and its root cannot bring the interface up',
    async () => {
      const [open, closed] = await Promise.all([host.create(), host.create(offline())]);
      expect(await reachedFrom(open, NEVER)).toEqual([
        'the API server',
        expect.stringContaining('name server'),
      ]);
      const raise = `python3 -c 'import fcntl, socket; fcntl.ioctl(socket.socket(), 35092, b"eth0".ljust(16, bytes(1)) + bytes([1]) + bytes(23))'`;
      expect(await outputOf(closed, raise)).toContain('Operation not permitted');
      expect(await reachedFrom(closed, NEVER)).toEqual([]);
    },
  );

  test.concurrent('needs only one of ip, perl and python3 in its image', async () => {
    const files = {
      'task.toml': `[environment]\n${OFFLINE}`,
      'environment/Dockerfile': `FROM ${BASE_IMAGE}\nRUN rm /usr/bin/perl\nUSER nobody`,
    };
    expect(await outputOf(await host.create(host.spec(files)), 'tail -n +2 /proc/net/route; id -un')).toBe(
      'nobody\n',
    );
  });

  test.concurrent('is refused where neither the capability nor a policy turns it off', async () => {
    await expect(withSandbox(host, await baseline(), offline(), () => 'it started')).rejects.toMatchObject({
      kind: 'task',
      message: expect.stringMatching(/cannot turn a sandbox's network off.*still reaches the API server/),
    });
  });

  test.concurrent('is refused where the template lets it bring its interface up again', async () => {
    const containers = [{ name: 'sandbox', securityContext: { capabilities: { add: ['NET_ADMIN'] } } }];
    const settings = { template_file: templateFile({ spec: { containers } }) };
    await expect(withSandbox(host, settings, offline(), () => 'it started')).rejects.toThrow('still reaches');
  });

  test.concurrent("runs without the capability where the node drops its pod's packets", async () => {
    const [settings, spec] = [await baseline(), offline()];
    const ran = withSandbox(host, settings, spec, (sandbox) =>
      outputOf(sandbox, 'cat /sys/class/net/eth0/operstate'),
    );
    // This cluster has no plug-in that enforces a NetworkPolicy. The rule is what one would write.
    const pod = await eventually('its address', () =>
      podOf(host.hostId, spec, settings.namespace).then((found) => found?.status.podIP && found),
    );
    const rule = (verb) =>
      onCluster(
        'node',
        pod.spec.nodeName.at(-1),
        'iptables',
        '-w',
        verb,
        'FORWARD',
        '-s',
        pod.status.podIP,
        '-j',
        'DROP',
      );
    await rule('-I');
    expect(await ran.finally(() => rule('-D'))).toBe('up\n');
  });
});
