/** Every address and name here is served by outside.mjs, inside the private engine's own network. */
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { SandboxLostError } from '../../../activities/sandbox/sandbox';
import { findProgram } from '../../../system/programs';
import { BASE_IMAGE, noDocker } from '../../support/docker';
import { enginePid, makeCertificate, serveBeside } from '../../support/engine-network';
import { skipping } from '../../support/skip';
import { tempDir, writeFiles } from '../../support/tasks';
import { useDeployment, verifier } from '../../support/trials';
import { composeFile, labelled, sidecar } from '../task/support';
import { imageToml, outputOf, restoringEnv, run, untilFile, useHost } from './harness';

const allowing = (...hosts) => `network_mode = "allowlist"\nallowed_hosts = ${JSON.stringify(hosts)}\n`;

/** Python, in which each probe gives what came back, or "no". */
const PROBES = String.raw`import socket, ssl, sys, urllib.request
def get(url):
    return urllib.request.urlopen(url, context=ssl._create_unverified_context()).read().decode()
def send(address, data, port=8080):
    with socket.create_connection((address, port)) as own:
        own.sendall(data.encode())
        return own.makefile().read()
def ask(address, *hosts, target="/"):
    requests = "".join(f"GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n" for host in hosts)
    return "+".join(part.split("\n\n")[1] for part in send(address, requests).split("HTTP/1.1 ")[1:])
def echo(address, kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as own:
        own.connect((address, 7))
        own.send(b"echo\n")
        return own.recv(4).decode()
for probe in sys.stdin:
    try: print(eval(probe) or "no")
    except OSError: print("no")`;

/** `expected` has each probe with its answer. */
async function expectReach(sandbox, expected: Record<string, string>) {
  const probes = Object.keys(expected);
  const env = { PROBES, LIST: probes.join('\n') };
  const answers = (await outputOf(sandbox, 'python3 -c "$PROBES" <<<"$LIST"', { env })).split('\n');
  expect(Object.fromEntries(probes.map((probe, index) => [probe, answers[index]]))).toEqual(expected);
}

const INDEX = 'get("https://index.test")';
const FIX = 'get("https://fix.test")';
const ONLY_INDEX = { [INDEX]: 'index.test at 192.0.2.10', [FIX]: 'no', 'echo("192.0.2.10")': 'no' };

const missing = noDocker ?? (enginePid ? undefined : 'it needs the engine of .ci/with-sandboxes');

skipping(missing ?? (findProgram('nft') ? undefined : 'nft is not on PATH')).describe(
  'a network allowlist',
  () => {
    const host = useHost('docker');
    let outside;
    beforeAll(async () => {
      const dir = writeFiles(tempDir(), { 'image/Dockerfile': `FROM ${BASE_IMAGE}\nCOPY usr /usr\n` });
      // The engine reaches no package index, so the gate's base gets this machine's nft.
      const script = `mkdir -p image/usr/{sbin,lib}; cp "$(command -v nft)" image/usr/sbin
      cp -L $(ldd "$(command -v nft)" | grep -o '=> /[^ ]*' | cut -c4- | grep -v /libc.so) image/usr/lib
      docker build --quiet --tag debian:bookworm-slim image`;
      execFileSync('bash', ['-ec', script], { cwd: dir, stdio: 'pipe' });
      outside = await serveBeside(enginePid, [join(__dirname, 'outside.mjs'), makeCertificate()]);
    });
    afterAll(() => void outside.kill());

    describe('of names', () => {
      let sandbox;
      beforeAll(async () => {
        sandbox = await host.create(
          host.spec({ 'task.toml': imageToml(allowing('Index.Test.', '*.files.test')) }),
        );
      });

      test('lets HTTP and TLS through to those names, on any port and with no proxy set', () =>
        expectReach(sandbox, {
          [INDEX]: 'index.test at 192.0.2.10',
          'get("http://index.test:8080")': 'index.test at 192.0.2.10',
          'get("https://a.b.files.test")': 'a.b.files.test at 192.0.2.10',
          'len(get("https://index.test/large"))': '20000000',
        }));

      test('stops other names on the same address, other protocols and lookups', () =>
        expectReach(sandbox, {
          [FIX]: 'no',
          'get("https://files.test")': 'no',
          'get("https://myfiles.test")': 'no',
          'get("https://www.index.test")': 'no',
          'get("https://192.0.2.10")': 'no',
          'socket.gethostbyname("fix.test")': 'no',
          'ask("192.0.2.10", "fix.test")': 'no',
          'ask("192.0.2.10", "index.test", target="http://fix.test/")': 'no',
          'ask("192.0.2.10", "index.test\\r\\nHost: fix.test")': 'no',
          '"fix" in ask("192.0.2.10", "index.test", "fix.test")': 'no',
          'echo("index.test")': 'no',
          'echo("192.0.2.10", socket.SOCK_DGRAM)': 'no',
          'socket.socket(socket.AF_PACKET, socket.SOCK_RAW)': 'no',
          'socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1) or "marked"': 'no',
        }));

      test('answers lookups over TCP by the same rule', async () => {
        const lookUp = 'RES_OPTIONS=use-vc getent ahostsv4';
        expect(await outputOf(sandbox, `${lookUp} index.test | head -c 10; ${lookUp} fix.test`)).toBe(
          '192.0.2.10',
        );
      });

      test("goes where the name really is, whatever the sandbox's own files say", async () => {
        await run(sandbox, 'echo 192.0.2.20 index.test fix.test >>/etc/hosts');
        await expectReach(sandbox, {
          ...ONLY_INDEX,
          'ask("192.0.2.20", "index.test")': 'index.test at 192.0.2.10',
        });
      });

      test("leaves the sandbox's loopback alone, and outlasts bad input", async () => {
        const garbage = `for n in {1..20}; do head -c $((n * 7)) /dev/urandom | tee /dev/udp/192.0.2.53/53 >/dev/tcp/192.0.2.10/443; done`;
        await run(sandbox, garbage);
        await expectReach(sandbox, {
          '(s := socket.create_server(("127.0.0.1", 80))) and socket.create_connection(s.getsockname()) and "up"':
            'up',
          ...ONLY_INDEX,
        });
      });
    });

    test.concurrent('of addresses lets any protocol through to them, and to nothing else', async () => {
      const toml = imageToml(allowing('192.0.2.8/30', '192.0.2.10', '2001:db8::/32'));
      await expectReach(await host.create(host.spec({ 'task.toml': toml })), {
        [FIX]: 'fix.test at 192.0.2.10',
        'echo("192.0.2.10")': 'echo',
        'echo("192.0.2.10", socket.SOCK_DGRAM)': 'echo',
        'echo("192.0.2.20")': 'no',
        'echo("192.0.2.20", socket.SOCK_DGRAM)': 'no',
      });
    });

    test.concurrent(
      'for one phase cuts what the phase before had opened, under another worker too',
      async () => {
        const spec = host.spec({ 'task.toml': `[agent]\n${allowing('index.test')}${imageToml()}` });
        const first = await host.create(spec);
        await expectReach(first, { [FIX]: 'fix.test at 192.0.2.10' });
        const talk =
          'exec 3<>/dev/tcp/192.0.2.10/7; while echo >&3 && read -r -u 3; do touch direct; sleep 0.05; done';
        const direct = run(first, talk);
        await untilFile(first, 'direct');

        const sandbox = await host.newProvider().open(spec);
        await sandbox.setNetwork(spec.task.agent.network);
        expect((await direct).timedOut).toBe(false);
        await expectReach(sandbox, ONLY_INDEX);
        const download = String.raw`exec 3<>/dev/tcp/index.test/8080; printf 'GET /endless HTTP/1.1\r\nHost: index.test\r\n\r\n' >&3
      read -r -u 3 && touch relayed; cat <&3`;
        const relayed = run(sandbox, download);
        await untilFile(sandbox, 'relayed');

        await sandbox.setNetwork(false);
        expect((await relayed).timedOut).toBe(false);
        await expectReach(sandbox, { [INDEX]: 'no', 'ask("192.0.2.10", "index.test")': 'no' });
        await sandbox.setNetwork(true);
        await expectReach(sandbox, { [FIX]: 'fix.test at 192.0.2.10', 'echo("192.0.2.20")': 'echo' });
      },
    );

    test.concurrent('binds an ENTRYPOINT from its start, is adopted, and is lost with its gate', async () => {
      const start = `for name in index fix; do getent hosts $name.test; done >/seen; exec "$@"`;
      const spec = host.spec({
        'task.toml': `[environment]\n${allowing('index.test')}`,
        'environment/Dockerfile': `FROM ${BASE_IMAGE}\nENTRYPOINT ${JSON.stringify(['sh', '-c', start, '-'])}`,
      });
      await host.create(spec);
      const sandbox = await host.newProvider().create(spec, new AbortController().signal);
      expect(await outputOf(sandbox, 'cat /seen')).toMatch(/^192.0.2.10 +index.test\n$/);
      await sandbox.assertIntact();

      await new Docker()
        .getContainer(`gate-trialflow-${host.hostId}-${spec.trialId}-main`)
        .remove({ force: true });
      await expect(sandbox.assertIntact()).rejects.toThrow(SandboxLostError);
      await expectReach(sandbox, { 'echo("192.0.2.10")': 'no' });
      await host.provider.destroy(spec);
      expect(await labelled(`trialflow.trial=${spec.trialId}`)).toEqual([]);
    });

    test.concurrent('binds each service of a Compose project, and they still reach each other', async () => {
      const report = `for name in index fix; do getent hosts $name.test; done >seen; python3 -m http.server 80`;
      const spec = host.spec({
        ...composeFile({
          services: {
            main: { links: ['db:database'], extra_hosts: ['mirror.test:192.0.2.20'], expose: ['80'] },
            db: sidecar(
              report.replaceAll('$', () => '$$'),
              { container_name: 'store', hostname: 'db1' },
            ),
          },
        }),
        'task.toml': `verifier.network_mode = "public"\n${imageToml(allowing('index.test', 'mirror.test'))}`,
      });
      const sandbox = await host.create(spec);
      await run(sandbox, 'until : </dev/tcp/db/80; do sleep 0.1; done');
      await expectReach(sandbox, {
        ...ONLY_INDEX,
        'socket.gethostbyname("fix.test")': 'no',
        'get("https://mirror.test")': 'mirror.test at 192.0.2.20',
        'echo(socket.inet_ntoa(bytes.fromhex(open("/proc/net/route").readlines()[1].split()[2])[::-1]))':
          'no',
        '{" ".join(get(f"http://{name}/seen").split()) for name in ("db", "store", "database")}':
          "{'192.0.2.10 index.test'}",
      });
      const connect = {
        script: "bash -c ': </dev/tcp/192.0.2.10/7 && getent hosts fix.test'",
        timeoutMs: 60_000,
      };
      expect(await sandbox.sidecars.run('db', { id: 'before', ...connect })).not.toBe(0);
      await sandbox.setNetwork(true);
      expect(await sandbox.sidecars.run('db', { id: 'after', ...connect })).toBe(0);
      await sandbox.assertIntact();
      await host.provider.destroy(spec);
      expect(await labelled(`trialflow.trial=${spec.trialId}`)).toEqual([]);
    });

    test.concurrent('refuses a service that could change the rules', async () => {
      const files = {
        ...composeFile({ services: { main: { cap_add: ['NET_ADMIN'] } } }),
        'task.toml': imageToml(allowing('index.test')),
      };
      await expect(host.create(host.spec(files, { consent: { compose: ['cap_add'] } }))).rejects.toThrow(
        'services.main.cap_add would get round "allowlist"',
      );
    });

    describe('in a trial', () => {
      const { trial } = useDeployment();

      test("is the agent's alone if the task says so, and yields to the guard no_network", async () => {
        const reach = 'for name in index fix; do getent hosts $name.test; done | wc -l';
        const files = {
          ...verifier(`${reach} >$logs/reward.txt`),
          'task.toml': `[agent]\n${allowing('index.test')}${imageToml()}`,
          'environment/Dockerfile': null,
        };
        const trials = await Promise.all(
          [{}, { no_network: true }].map((guards) => trial([reach], { files, guards })),
        );
        expect(trials.map(({ outputs, result }) => [outputs[0], result.reward])).toEqual([
          ['1\n', 2],
          ['0\n', 0],
        ]);
      });
    });

    describe('whose gate cannot be made', () => {
      restoringEnv();

      test("is the host's fault, and the remedy is named", async () => {
        process.env.TRIALFLOW_GATE_IMAGE = 'Not A Name';
        await expect(
          host.create(host.spec({ 'task.toml': imageToml(allowing('index.test')) })),
        ).rejects.toMatchObject({
          kind: 'sandbox',
          message: expect.stringContaining('TRIALFLOW_GATE_IMAGE'),
        });
      });
    });
  },
);
