/** Pulls and builds from a real private registry, with each client that a host may have, and on Podman. */
import { afterAll, beforeAll, beforeEach, describe, expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, readFileSync, symlinkSync } from 'node:fs';
import { connect, type AddressInfo } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { createServer } from 'node:tls';
import { BuildContext } from '../../../activities/sandbox/docker/build-context';
import { build, pull } from '../../../activities/sandbox/docker/fetch';
import { TrialError } from '../../../core/errors';
import { BASE_IMAGE, noDocker } from '../../support/docker';
import { enginePid, makeCertificate } from '../../support/engine-network';
import { skipping } from '../../support/skip';
import { tempDir, writeFiles } from '../../support/tasks';
import { offerOnly, outputOf, restoringEnv, unique, until, useHost } from './harness';
import { LOGINS, noRegistry, useRegistry } from './registry';
import { INSPECT, UNPACKED } from './tiny-image';

const engines = process.env.TRIALFLOW_TEST_ENGINES_DIR;
const program = (name) => join(engines, 'bin', name);
const NEVER = new AbortController().signal;

/** Each builds with `docker build`, and none with the classic builder. */
const modern = (from) => `FROM --platform=$BUILDPLATFORM ${from}
ARG TARGETARCH
RUN test -n "$TARGETARCH"
RUN \\
  --mount=type=tmpfs,target=/t echo mounted >/proof
`;
const NO_LOGIN = { kind: 'sandbox', message: expect.stringMatching(/no credentials.*docker login/) };

restoringEnv();

/** Leaves on PATH this client or none, and gives it a config with no login. */
function offerClient(path: string | undefined) {
  const dir = offerOnly();
  if (path) symlinkSync(path, join(dir, 'docker'));
  process.env.DOCKER_CONFIG = tempDir();
}

const docker = (...args) => execFileSync(program('docker'), args, { env: process.env, stdio: 'ignore' });

function addBuildx() {
  mkdirSync(join(process.env.DOCKER_CONFIG, 'cli-plugins'));
  symlinkSync(program('docker-buildx'), join(process.env.DOCKER_CONFIG, 'cli-plugins', 'docker-buildx'));
}

const named = (host, image) => host.spec({ 'task.toml': `environment.docker_image = "${image}"` });
const built = (host, dockerfile) =>
  host.spec({ 'task.toml': '', 'environment/Dockerfile': `${dockerfile}\n# ${unique()}\n` });
const inside = async (host, spec, script = INSPECT) => outputOf(await host.create(spec), script);

skipping(noDocker ?? noRegistry ?? (engines ? undefined : 'TRIALFLOW_TEST_ENGINES_DIR is not set')).describe(
  'a host',
  () => {
    const registry = useRegistry();
    beforeAll(() => enginePid && registry.reachFrom(enginePid));

    const failureOfPull = () =>
      pull(new Docker(), registry.newImage(), undefined, NEVER).catch((error) => error);
    const failureOfBuild = async () => {
      const dir = writeFiles(tempDir(), { Dockerfile: `FROM ${registry.newImage()}` });
      const recipe = { dir, dockerfile: 'Dockerfile' };
      return build(new Docker(), 'never', await BuildContext.read(dir), recipe, NEVER).catch(
        (error) => error,
      );
    };

    describe.each([
      ['the client and buildx', () => program('docker'), true],
      ['the client alone', () => program('docker'), false],
      ["Debian's client, which has BuildKit built in", () => '/usr/bin/docker', false],
    ])('with %s', (_what, client, hasBuildx) => {
      const host = useHost('docker');
      const logIn = (...args) => {
        registry.logIn(...args);
        if (hasBuildx) addBuildx();
      };
      beforeEach(() => {
        offerClient(client());
        if (hasBuildx) addBuildx();
      });

      test.each(hasBuildx ? LOGINS : ['auths'])('pulls and builds with a login from %s', async (where) => {
        logIn(where);
        expect(await inside(host, named(host, registry.newImage()))).toBe(UNPACKED);
        expect(await inside(host, built(host, `FROM ${registry.newImage()}`))).toBe(UNPACKED);
      });

      test("names a missing or wrong login as the host's fault, and a missing image as the task's", async () => {
        expect([await failureOfPull(), await failureOfBuild()]).toMatchObject([NO_LOGIN, NO_LOGIN]);
        logIn('auths', {}, 'wrong');
        expect([await failureOfPull(), await failureOfBuild()]).toMatchObject([NO_LOGIN, NO_LOGIN]);
        logIn();
        const image = `${registry.host}/tiny:2`;
        for (const spec of [named(host, image), built(host, `FROM ${image}`)])
          await expect(host.create(spec)).rejects.toMatchObject({
            kind: 'task',
            message: expect.stringContaining('not found'),
          });
      });

      test.each([429, 503])("does not blame the task for a registry's %i", async (status) => {
        logIn();
        registry.fail(status);
        for (const error of [await failureOfPull(), await failureOfBuild()]) {
          expect(error.message).toContain('down or rate-limited');
          expect(error).not.toBeInstanceOf(TrialError);
        }
      });

      test("builds BuildKit's syntax, and gives a step's own words if it fails", async () => {
        expect(await inside(host, built(host, modern(BASE_IMAGE)), 'cat /proof')).toBe('mounted\n');
        const step = 'RUN echo "toomanyrequests: status 503, the $((6 * 7))nd cause"; exit 9';
        await expect(host.create(built(host, `FROM ${BASE_IMAGE}\n${step}`))).rejects.toMatchObject({
          kind: 'task',
          message: expect.stringMatching(/code: 9[^]*the 42nd cause/),
        });
      });

      test("gives a build the config's proxies", async () => {
        logIn('auths', { proxies: { default: { httpProxy: 'http://proxy.test:3128' } } });
        const spec = built(host, `FROM ${BASE_IMAGE}\nRUN echo "$HTTP_PROXY" >/proof # ${unique()}`);
        expect(await inside(host, spec, 'cat /proof')).toBe('http://proxy.test:3128\n');
      });

      if (!hasBuildx) return;

      test.each([
        ['pull', failureOfPull, (image) => named(host, image)],
        ['build', failureOfBuild, (image) => built(host, `FROM ${image}`)],
      ])('tries a %s again when the rate limit has passed', async (_how, failOnce, specOf) => {
        logIn();
        const measured = registry.fail(429);
        await failOnce();
        const outage = registry.fail(429, measured.refused);
        expect(await inside(host, specOf(registry.newImage()))).toBe(UNPACKED);
        expect(outage.refused).toBe(measured.refused);
      });

      test('builds anew for the platform that DOCKER_DEFAULT_PLATFORM names', async () => {
        const spec = built(host, `${modern(BASE_IMAGE)}RUN echo $TARGETARCH >/proof`);
        expect(await inside(host, spec, 'cat /proof')).toBe(`${process.arch.replace('x64', 'amd64')}\n`);
        process.env.DOCKER_DEFAULT_PLATFORM = 'linux/s390x';
        expect(await inside(host, { ...spec, trialId: unique() }, 'cat /proof')).toBe('s390x\n');
      });

      // Made while openssl is still on PATH.
      let pem;
      beforeAll(() => void (pem = makeCertificate()));

      test('reaches the engine of a context over TLS', async () => {
        const [key, path] = [
          readFileSync(pem),
          new URL(process.env.DOCKER_HOST ?? 'unix:///var/run/docker.sock').pathname,
        ];
        const server = createServer(
          { key, cert: key, ca: key, requestCert: true, allowHalfOpen: true },
          (socket) => pipeline(socket, connect({ path, allowHalfOpen: true }), socket, () => undefined),
        );
        await once(server.listen(0, '127.0.0.1').unref(), 'listening');
        const settings = `host=tcp://127.0.0.1:${(server.address() as AddressInfo).port},ca=${pem},cert=${pem},key=${pem}`;
        docker('context', 'create', 'far', '--docker', settings);
        delete process.env.DOCKER_HOST;
        process.env.DOCKER_CONTEXT = 'far';
        const sandbox = await host.newProvider().create(built(host, modern(BASE_IMAGE)), NEVER);
        expect(await outputOf(sandbox, 'cat /proof')).toBe('mounted\n');
        server.close();
      });

      test('finds its engine by the current context, and names one that is missing', async () => {
        const address = process.env.DOCKER_HOST ?? 'unix:///var/run/docker.sock';
        delete process.env.DOCKER_HOST;
        docker('context', 'create', 'mine', '--docker', `host=${address}`);
        docker('context', 'use', 'mine');
        const provider = host.newProvider();
        expect(await provider.check()).toContain(`${address}, of the context "mine"`);
        const sandbox = await provider.create(built(host, modern(BASE_IMAGE)), NEVER);
        expect(await outputOf(sandbox, 'cat /proof')).toBe('mounted\n');

        process.env.DOCKER_CONTEXT = 'absent';
        expect(() => host.newProvider()).toThrow('The Docker context "absent" is not in');
      });
    });

    describe('with only a socket', () => {
      const host = useHost('docker');
      beforeEach(() => offerClient(undefined));

      test("builds BuildKit's syntax, and gives a step's own words if it fails", async () => {
        expect(await inside(host, built(host, modern(BASE_IMAGE)), 'cat /proof')).toBe('mounted\n');
        const spec = built(host, `FROM ${BASE_IMAGE}\nRUN echo "the $((6 * 7))nd cause"; exit 9`);
        await expect(host.create(spec)).rejects.toThrow(/code: 9[^]*the 42nd cause/);
      });

      test('is told that logins need the client', async () => {
        registry.logIn();
        const told = { kind: 'sandbox', message: expect.stringContaining('the worker has none on its PATH') };
        expect([await failureOfPull(), await failureOfBuild()]).toMatchObject([told, told]);
      });

      test("does not blame the task for a registry's outage", async () => {
        registry.fail(503, Infinity, '/v2/');
        for (const error of [await failureOfPull(), await failureOfBuild()])
          expect(error.message).toContain('down or rate-limited');
      });
    });

    describe('with Podman', () => {
      const host = useHost('docker');
      let [podman, address, log] = [undefined, '', ''];
      beforeAll(async () => {
        const settings = `[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
        [engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "file"`;
        const dir = writeFiles(tempDir(), {
          'containers.conf': settings,
          '.config/containers/registries.conf': `[[registry]]\nlocation = "${registry.host}"\ninsecure = true\n`,
        });
        address = `unix://${dir}/socket`;
        const folders = ['root', 'runroot', 'tmpdir', 'network-config-dir'].map(
          (name) => `--${name}=${dir}/${name}`,
        );
        // In namespaces of its own, so that its bridge and mounts go with it.
        const start = ['--net', '--mount', 'sh', '-c', 'ip link set lo up && exec podman "$@"', '-'];
        podman = spawn('unshare', [...start, ...folders, 'system', 'service', '--time=120', address], {
          env: {
            ...process.env,
            PATH: `${engines}/bin:${process.env.PATH}`,
            CONTAINERS_CONF_OVERRIDE: join(dir, 'containers.conf'),
            HOME: dir,
          },
        });
        podman.stderr.on('data', (chunk) => (log += chunk));
        await until(() => existsSync(join(dir, 'socket')) || podman.exitCode !== null);
        await registry.reachFrom(podman.pid);
      });
      afterAll(() => podman.kill() && once(podman, 'exit'));
      beforeEach(() => {
        offerClient(program('docker'));
        process.env.DOCKER_HOST = address;
      });

      test('pulls with a login, and removes a sandbox without waiting for it to stop', async () => {
        await expect(host.create(named(host, registry.newImage()))).rejects.toMatchObject(NO_LOGIN);
        registry.logIn();
        const spec = named(host, registry.newImage());
        expect(await inside(host, spec)).toBe(UNPACKED);
        await host.provider.destroy(spec);
        expect(await host.provider.list()).toEqual([]);
        expect(log).not.toContain('failed to stop container');
      });

      test("builds BuildKit's syntax with its own builder, even beside buildx", async () => {
        registry.logIn();
        addBuildx();
        // Docker 20.10 knows no here-documents.
        const spec = built(host, `${modern(registry.newImage())}RUN \\\n  cat >>/proof <<END\nhere\nEND`);
        expect(await inside(host, spec, 'cat /proof')).toBe('mounted\nhere\n');
      });
    });
  },
);
