import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { Builds } from '../../../../activities/sandbox/kubernetes/builds';
import { findProgram } from '../../../../system/programs';
import { BASE_IMAGE } from '../../../support/base-image';
import { REGISTRY } from '../../../support/kubernetes';
import { needsSandbox, skippingEvenInCi } from '../../../support/skip';
import { tempDir, writeFiles } from '../../../support/tasks';
import { outputOf, unique, until, useHost } from '../harness';
import { NEVER } from './support';

const stamped = (step = 'cat /proc/sys/kernel/random/uuid >/stamp') => ({
  'task.toml': '',
  'environment/Dockerfile': `FROM ${BASE_IMAGE}\nRUN : ${unique()}; ${step}\n`,
});

needsSandbox('kubernetes').describe('a Dockerfile', () => {
  const host = useHost('kubernetes');
  const buildsWith = async (builder) =>
    new Builds(await host.provider.cluster(), unique(), REGISTRY, builder);

  test.concurrent('is built by one of the workers that want it, and again only when it changes', async () => {
    const [files, built] = [stamped(), []];
    const builder = (dir, image, signal) =>
      host.provider.builder(dir, image, signal).then(() => built.push(image));
    const ensure = async (each) =>
      (await buildsWith(builder)).ensure(host.spec(each).task.environment.dir, NEVER);
    const [first, ...others] = [
      ...(await Promise.all([files, files, files].map(ensure))),
      await ensure(files),
    ];
    expect(others).toEqual([first, first, first]);
    const changed = await ensure({ ...files, 'environment/new-file': '' });
    expect(built).toEqual([first.image, changed.image]);
  });

  test.concurrent('that one worker fails to build is tried by the next', async () => {
    const { dir } = host.spec(stamped()).task.environment;
    const failing = await buildsWith(() => Promise.reject(new Error('no disk')));
    await expect(failing.ensure(dir, NEVER)).rejects.toThrow('no disk');
    await expect(
      (await buildsWith(() => Promise.reject(new Error('tried')))).ensure(dir, NEVER),
    ).rejects.toThrow('tried');
  });

  test.concurrent('whose builder has died is taken over', async () => {
    const [{ dir }, dying] = [host.spec(stamped()).task.environment, host.newProvider()];
    const cluster = await dying.cluster();
    let finish;
    const stuck = new Builds(cluster, 'dead', REGISTRY, () => new Promise((resolve) => (finish = resolve)));
    const abandoned = stuck.ensure(dir, NEVER).catch(() => undefined);
    await until(() => finish);
    cluster.call = () => Promise.reject(new Error('it is dead'));
    const next = await buildsWith(() => Promise.reject(new Error('taken over')));
    await expect(next.ensure(dir, NEVER)).rejects.toThrow('taken over');
    finish();
    await abandoned;
  });

  test.concurrent('whose image the registry has dropped is built again', async () => {
    const spec = host.spec(stamped('echo built >/stamp'));
    await (await buildsWith(() => Promise.resolve())).ensure(spec.task.environment.dir, NEVER);
    expect(await outputOf(await host.create(spec), 'cat /stamp')).toBe('built\n');
  });

  test.concurrent("that cannot be pushed is not the task's fault", async () => {
    const provider = host.newProvider({ registry: `${REGISTRY}/a..b` });
    await expect(provider.create(host.spec(stamped()), NEVER)).rejects.toMatchObject({
      kind: 'sandbox',
      message: expect.stringContaining('Cannot push'),
    });
  });

  // No package registry of CI has a build of it.
  skippingEvenInCi(findProgram('buildkitd') ? undefined : 'buildkitd is not on PATH').describe(
    'with BuildKit',
    () => {
      let daemon, buildkit;
      beforeAll(async () => {
        const config = `[registry."docker.io"]\nmirrors = ["${REGISTRY}"]\n[registry."${REGISTRY}"]\nhttp = true\n`;
        const dir = writeFiles(tempDir(), { 'config.toml': config });
        buildkit = `unix://${dir}/socket`;
        const flags = {
          addr: buildkit,
          root: join(dir, 'root'),
          config: join(dir, 'config.toml'),
          'containerd-worker': false,
        };
        const args = Object.entries(flags).map(([name, value]) => `--${name}=${value}`);
        daemon = spawn('unshare', ['--mount', 'buildkitd', ...args], { stdio: 'ignore' });
        await until(() => existsSync(join(dir, 'socket')));
      });
      afterAll(() => void daemon?.kill());

      test('is built and pushed', async () => {
        const sandbox = await host
          .newProvider({ buildkit })
          .create(host.spec(stamped('echo built >/stamp')), NEVER);
        expect(await outputOf(sandbox, 'cat /stamp')).toBe('built\n');
      });

      test.each([
        ['task', /the 42nd cause/, stamped('echo "the $((6 * 7))nd cause"; exit 9'), {}],
        ['task', /no-such/, { ...stamped(), 'environment/Dockerfile': `FROM ${REGISTRY}/no-such:1` }, {}],
        [undefined, /Cannot reach BuildKit/, stamped(), { buildkit: 'unix:///no/socket' }],
      ])('fails as %s with %s', async (kind, message, files, settings) => {
        const provider = host.newProvider({ buildkit, ...settings });
        const error = await provider.create(host.spec(files), NEVER).catch((thrown) => thrown);
        expect([error.kind, error.message]).toEqual([kind, expect.stringMatching(message)]);
      });
    },
  );
});
