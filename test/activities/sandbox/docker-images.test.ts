import { afterEach, expect, jest, test } from '@jest/globals';
import Docker from 'dockerode';
import { execFileSync, spawn, spawnSync } from 'node:child_process';
import { chmodSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { archive } from '../../../activities/sandbox/docker/build-context';
import { runClient } from '../../../activities/sandbox/docker/client';
import { BASE_IMAGE, describeDocker, noDocker } from '../../support/docker';
import { processesWith } from '../../support/processes';
import { skipping } from '../../support/skip';
import { tempDir, writeFiles } from '../../support/tasks';
import { outputOf, run, unique, until, useHost } from './harness';

/** Every Dockerfile differs, so that no earlier run has built it. */
const specOf = (host, steps, files = {}, from = BASE_IMAGE) =>
  host.spec({
    'task.toml': '',
    'environment/Dockerfile': `FROM ${from}\n${steps}\n# ${unique()}\n`,
    ...files,
  });

describeDocker('docker: images', () => {
  const host = useHost('docker');
  const janitor = useHost('docker');
  const again = (spec) => ({ ...spec, trialId: unique() });
  afterEach(() => void jest.restoreAllMocks());

  test('are built once for 8 creates by 2 workers, and again only when the content changes', async () => {
    // Whichever way a build goes, it first asks what the engine is.
    const builds = jest.spyOn(Docker.prototype, 'version');
    const spec = specOf(host, 'COPY . /context', {
      'environment/data': 'one',
      'environment/.dockerignore': 'notes\n!notes/kept\n',
      'environment/notes/kept': '',
      'environment/notes/ignored': 'one',
    });
    const workers = [host.provider, host.newProvider()];
    const sandboxes = await Promise.all(
      Array.from({ length: 8 }, (_, n) => workers[n % 2].create(again(spec), new AbortController().signal)),
    );
    expect(await outputOf(sandboxes[7], 'ls /context/notes; cat /context/data')).toBe('kept\none');
    expect(builds).toHaveBeenCalledTimes(1);

    writeFiles(spec.task.environment.dir, { 'notes/ignored': 'two', data: 'one' });
    await host.create(again(spec));
    expect(builds).toHaveBeenCalledTimes(1);

    writeFiles(spec.task.environment.dir, { data: 'two' });
    expect(await outputOf(await host.create(again(spec)), 'cat /context/data')).toBe('two');
    expect(builds).toHaveBeenCalledTimes(2);
  });

  test.each([
    ['a failing step', 'RUN echo "the $((6 * 7))nd cause"; exit 9', /Dockerfile.*code: 9[^]*the 42nd cause/],
    [
      'a failing BuildKit step',
      'RUN --mount=type=tmpfs,target=/t echo "the $((6 * 7))nd cause"; exit 9',
      /Dockerfile.*code: 9[^]*the 42nd cause/,
    ],
    ['bad syntax', 'FORM x', /Dockerfile.*unknown instruction: FORM/],
    ['a missing file', 'COPY absent.txt /', /Dockerfile.*absent\.txt/],
    ['no bash', 'RUN rm /bin/bash', /needs bash/],
    ['no coreutils', 'RUN rm /usr/bin/head', /head: command not found/],
  ])("%s is the task's fault, and the cause is named", async (_what, steps, message) => {
    await expect(host.create(specOf(host, steps))).rejects.toMatchObject({
      kind: 'task',
      message: expect.stringMatching(message),
    });
  });

  test('an image name that cannot be pulled is named', async () => {
    const spec = host.spec({ 'task.toml': '[environment]\ndocker_image = "Not A Name"' });
    await expect(host.create(spec)).rejects.toMatchObject({
      kind: 'task',
      message: expect.stringContaining('Cannot pull Not A Name'),
    });
  });

  test('an aborted build leaves no process or container', async () => {
    const token = unique();
    const controller = new AbortController();
    const creating = host.provider.create(specOf(host, `RUN sleep 600; : ${token}`), controller.signal);
    await until(() => processesWith(token).length > 0);
    controller.abort(new Error('cancelled'));
    await expect(creating).rejects.toThrow('cancelled');
    await until(() => processesWith(token).length === 0);
    await until(async () =>
      (await new Docker().listContainers({ all: true })).every(({ Command }) => !Command.includes(token)),
    );
  });

  test('a build ends with a worker that is killed', async () => {
    const token = unique();
    const script = `require('./dist/activities/sandbox/docker/client').runClient(['build', '--force-rm', '-'],
      { env: process.env, input: process.env.DOCKERFILE, endsWithWorker: true })`;
    const DOCKERFILE = `FROM ${BASE_IMAGE}\nRUN sleep 600; : ${token}`;
    const worker = spawn(process.execPath, ['-e', script], { env: { ...process.env, DOCKERFILE } });
    await until(() => processesWith(token).length > 0);
    worker.kill('SIGKILL');
    await until(() => processesWith(token).length === 0);
    expect(processesWith(token)).toEqual([]);
  });

  test('a client that does not read its context is heard out', async () => {
    const input = archive(writeFiles(tempDir(), { large: Buffer.alloc(5_000_000) }));
    const script = 'exec <&-; sleep 0.2; echo no >&2; exit 1';
    const dir = writeFiles(tempDir(), { docker: `#!/bin/bash\n${script}` });
    chmodSync(join(dir, 'docker'), 0o755);
    const env = { PATH: `${dir}:${process.env.PATH}` };
    expect(await runClient(['build'], { env, input })).toEqual({ ok: false, stdout: '', stderr: 'no\n' });
  });

  test('Dockerfile.dockerignore wins over .dockerignore', async () => {
    const spec = specOf(host, 'COPY . /context', {
      'environment/.dockerignore': 'a',
      'environment/Dockerfile.dockerignore': 'b',
      'environment/a': '',
      'environment/b': '',
    });
    expect(await outputOf(await host.create(spec), 'echo /context/?')).toBe('/context/a\n');
  });

  test("BuildKit's syntax is built", async () => {
    const spec = specOf(host, 'RUN --mount=type=cache,target=/cache echo built >/proof');
    expect(await outputOf(await host.create(spec), 'cat /proof')).toBe('built\n');
  });

  test('pruning removes only what this host built, no container uses, and nobody wanted lately', async () => {
    const spec = specOf(janitor, `LABEL case=${unique()}`);
    await janitor.create(spec);
    const container = new Docker().getContainer(`trialflow-${janitor.hostId}-${spec.trialId}-main`);
    const image = new Docker().getImage((await container.inspect()).Config.Image);
    await janitor.provider.prune(Infinity);
    await janitor.provider.destroy(spec);
    await janitor.provider.prune(Date.now() - 600_000);
    await host.provider.prune(Infinity);
    await expect(image.inspect()).resolves.toHaveProperty('Id');
    await janitor.provider.prune(Infinity);
    await expect(image.inspect()).rejects.toMatchObject({ statusCode: 404 });
  });
});

const busybox = spawnSync('which', ['busybox'], { encoding: 'utf8' }).stdout.trim();
const isStatic = busybox !== '' && spawnSync('ldd', [busybox]).status === 1;

skipping(noDocker ?? (isStatic ? undefined : 'no static busybox is on PATH')).describe(
  'docker: busybox',
  () => {
    const host = useHost('docker');

    test('an image with only bash and busybox runs commands, caps output and keeps time', async () => {
      const applets = execFileSync(busybox, ['--list'], { encoding: 'utf8' }).split('\n').join(' ');
      const steps = `COPY busybox.sh /out/bin/busybox
      RUN cp -L --parents /bin/bash $(ldd /bin/bash | grep -o '/[^ ]*') /out && \\
          for name in ${applets}; do [ -e "/out/bin/$name" ] || ln -s busybox "/out/bin/$name"; done
      FROM scratch
      COPY --from=0 /out /
      WORKDIR /app`;
      const sandbox = await host.create(
        specOf(host, steps, { 'environment/busybox.sh': readFileSync(busybox) }),
      );

      expect(await outputOf(sandbox, String.raw`printf '\0'; sleep 0.1; printf '\xc3\xa9\\\n'`)).toBe(
        '\0é\\\n',
      );
      expect(await outputOf(sandbox, 'sleep 600 & echo ok')).toBe('ok\n');
      expect(await outputOf(sandbox, `#${'x'.repeat(200_000)}\necho long`)).toBe('long\n');
      expect(
        await outputOf(sandbox, 'printf head; head -c 8000000 /dev/zero; printf tail', { maxOutputBytes: 8 }),
      ).toBe('head\n[8000000 bytes of output dropped]\ntail');
      expect(await run(sandbox, 'echo partial; sleep 600', { timeoutMs: 1000 })).toMatchObject({
        output: 'partial\n',
        timedOut: true,
      });
      await sandbox.writeFile('/app/file', Buffer.from('a\0b'));
      expect(String(await sandbox.readFile('/app/file', 10))).toBe('a\0b');
    });
  },
);
