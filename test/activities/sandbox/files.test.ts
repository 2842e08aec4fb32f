import { beforeAll, expect, test } from '@jest/globals';
import { randomBytes } from 'node:crypto';
import { symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { tempDir, writeFiles } from '../../support/tasks';
import { describeEachSandbox, outputOf, run } from './harness';

describeEachSandbox('files', (host) => {
  let sandbox;
  const at = (name) => `${sandbox.paths.workdir}/${name}`;
  beforeAll(async () => {
    sandbox = await host.create();
  });

  test.each([0, 1, 5_000_000])('%d random bytes come back the same', async (length) => {
    const bytes = randomBytes(length);
    await sandbox.writeFile(at('data'), Buffer.from('what was there before'));
    await sandbox.writeFile(at('data'), bytes);
    expect((await sandbox.readFile(at('data'), 10_000_000)).equals(bytes)).toBe(true);
    expect(
      (await sandbox.readFile(at('data'), 2_000_000, { piece: 2 })).equals(bytes.subarray(4_000_000)),
    ).toBe(true);
  });

  test.each(['with space', `it's "quoted"`, '-n', '$(echo x)*', 'new\nline', 'é中', 'back\\slash'])(
    'a file may be named %j',
    async (name) => {
      await sandbox.writeFile(at(name), Buffer.from(name));
      expect(String(await sandbox.readFile(at(name), 100))).toBe(name);
      expect(await outputOf(sandbox, 'cat "./$NAME"', { env: { NAME: name } })).toBe(name);
    },
  );

  test('reading stops at the limit', async () => {
    await run(sandbox, 'seq 100000 >long');
    expect(String(await sandbox.readFile(at('long'), 4))).toBe('1\n2\n');
  });

  test('anything but a regular file reads as null', async () => {
    await run(sandbox, 'mkdir folder; mkfifo pipe; ln -s /dev/zero endless');
    for (const name of ['missing', 'folder', 'pipe', 'endless'])
      expect(await sandbox.readFile(at(name), 10)).toBeNull();
  });

  test('writing into a missing folder names the path and breaks nothing', async () => {
    const error = await sandbox.writeFile(at('no/folder'), randomBytes(200_000)).catch((thrown) => thrown);
    expect(error.message).toContain(`cannot write ${at('no/folder')}`);
    expect(error.usable).toBe(true);
    expect(await outputOf(sandbox, 'echo fine')).toBe('fine\n');
  });

  const upload = () => {
    const dir = writeFiles(tempDir(), { 'run.sh': 'echo ran', 'deep/é x': 'deep\n', '.hidden': 'hidden\n' });
    symlinkSync('deep/é x', join(dir, 'link'));
    return dir;
  };
  const INSPECT = './run.sh; cat .hidden link; readlink link';
  const UPLOADED = 'ran\nhidden\ndeep\ndeep/é x\n';

  test('an upload into an existing folder keeps its mode and its other files', async () => {
    await run(sandbox, 'mkdir -m 751 there; echo old >there/run.sh; echo other >there/other');
    await sandbox.upload(upload(), at('there'));
    const script = `${INSPECT}; cat other; ls -ld . | cut -c1-10`;
    expect(await outputOf(sandbox, script, { cwd: at('there') })).toBe(`${UPLOADED}other\ndrwxr-x--x\n`);
  });

  test('an upload makes a new folder in the state folder, from a link too, and can be repeated', async () => {
    const [link, cwd] = [join(tempDir(), 'link'), `${sandbox.paths.state}/fresh`];
    symlinkSync(upload(), link);
    await sandbox.upload(link, cwd);
    await sandbox.upload(link, cwd);
    expect(await outputOf(sandbox, INSPECT, { cwd })).toBe(UPLOADED);
  });

  test('the log folders exist', async () => {
    expect(await outputOf(sandbox, 'ls', { cwd: sandbox.paths.logs })).toBe('agent\nartifacts\nverifier\n');
  });
});
