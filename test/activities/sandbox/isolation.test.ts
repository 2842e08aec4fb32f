import { beforeAll, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer, type AddressInfo } from 'node:net';
import { isRootless } from '../../../activities/sandbox/overlay/launcher';
import { hasOwnNetwork } from '../../../activities/sandbox/overlay/network';
import { BASE_IMAGE } from '../../support/base-image';
import { skipping } from '../../support/skip';
import { tempDir } from '../../support/tasks';
import {
  describeEachSandbox,
  isOverlay,
  imageToml,
  ISOLATING,
  needsUsers,
  outputOf,
  run,
  until,
} from './harness';

describeEachSandbox(
  'isolation',
  (host, kind) => {
    let sandbox;
    beforeAll(async () => {
      sandbox = await host.create(host.spec({ 'task.toml': imageToml('network_mode = "no-network"') }));
    });

    test("hides the host's files, variables and processes, and makes its kernel settings read-only", async () => {
      const script = `ls "$DIR" 2>/dev/null; echo "\${TRIALFLOW_TEST_TMP-unset}"; pgrep node
      for file in /proc/sys/kernel/core_pattern /sys/kernel/*; do [[ -f $file && -w $file ]] && echo "$file"; done`;
      expect(await outputOf(sandbox, script, { env: { DIR: host.dataDir } })).toBe('unset\n');
    });

    test('without a network, leaves only a working loopback', async () => {
      const script = `import socket
server = socket.create_server(("localhost", 0))
socket.create_connection(server.getsockname())
print(open("/proc/net/route").readlines()[1:])`;
      expect(await outputOf(sandbox, 'python3 -c "$SCRIPT"', { env: { SCRIPT: script } })).toBe('[]\n');
    });

    if (isOverlay(kind))
      skipping(isRootless() ? 'mounting needs root' : undefined).test(
        "leaves this machine's shared mounts alone",
        async () => {
          const shell = (script) =>
            execFileSync('bash', ['-ec', script], { env: { ...process.env, dir }, encoding: 'utf8' });
          const dir = tempDir();
          shell('mount --make-shared -t tmpfs outer "$dir"; mkdir "$dir/in"; mount -t tmpfs inner "$dir/in"');
          try {
            const spec = host.spec();
            await host.create(spec);
            await host.provider.destroy(spec);
            expect(shell('findmnt -no SOURCE "$dir/in"')).toBe('inner\n');
          } finally {
            shell('umount --lazy "$dir"');
          }
        },
      );

    // A known gap, which `gaps` reports.
    const withoutSlirp = isOverlay(kind) && !hasOwnNetwork();
    (withoutSlirp ? test.failing : test)("with a network, cannot reach this machine's loopback", async () => {
      const server = createServer((socket) => socket.end());
      await once(server.listen(0, '127.0.0.1'), 'listening');
      const script = `: 2>/dev/null </dev/tcp/127.0.0.1/${(server.address() as AddressInfo).port}`;
      const { returncode } = await run(await host.create(), script).finally(() => server.close());
      expect(returncode).toBe(1);
    });

    needsUsers(kind).test(
      "runs commands as the image's user or the one named, and trialflow's own as root",
      async () => {
        const sandbox = await host.create(
          host.spec({
            'task.toml': '',
            'environment/Dockerfile': `FROM ${BASE_IMAGE}\nWORKDIR /srv\nUSER nobody\n`,
          }),
        );
        const script = 'id -un; pwd; echo error >/dev/stderr; touch /logs/agent/mine';
        expect(await run(sandbox, script)).toMatchObject({ output: 'nobody\n/srv\nerror\n', returncode: 0 });
        expect(await outputOf(sandbox, 'id -un', { user: 'daemon' })).toBe('daemon\n');
        expect(await outputOf(sandbox, `#${'x'.repeat(200_000)}\nid -un`)).toBe('nobody\n');
        expect((await run(sandbox, 'sleep 600', { timeoutMs: 100 })).timedOut).toBe(true);
        await run(sandbox, 'umask 077; printf secret >/root/file', { user: sandbox.admin });
        expect(String(await sandbox.readFile('/root/file', 10))).toBe('secret');
      },
    );

    test('names a user that the image lacks', async () => {
      await expect(run(sandbox, 'true', { user: 'stranger' })).rejects.toThrow('stranger');
    });

    test('reaps orphans, and reports what was written', async () => {
      await run(sandbox, 'for n in {1..20}; do (sleep 0.05 &); done; head -c 3000000 /dev/zero >big');
      await until(async () => (await outputOf(sandbox, 'ps -e -o comm= | grep -c sleep')) === '0\n');
      expect(await outputOf(sandbox, 'ps -o stat= --ppid 1')).not.toContain('Z');
      expect(await sandbox.diskUsage()).toBeGreaterThan(3_000_000);
    });
  },
  ISOLATING,
);
