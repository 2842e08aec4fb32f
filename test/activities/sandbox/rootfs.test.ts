/** Where images come from without Docker. */
import { beforeAll, beforeEach, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { listDir } from '../../../system/files';
import { findProgram } from '../../../system/programs';
import { whyMissing } from '../../support/sandboxes';
import { needsSandbox, skipping } from '../../support/skip';
import { tempDir, writeFiles } from '../../support/tasks';
import { offerOnly, outputOf, restoringEnv, unique, until, useHost } from './harness';
import { LOGINS, noRegistry, useRegistry } from './registry';
import { INSPECT, makeLayers, savedImage, UNPACKED } from './tiny-image';

restoringEnv();

const hasSkopeo = findProgram('skopeo') && findProgram('umoci');
const needsSkopeo = skipping(hasSkopeo ? undefined : 'skopeo and umoci are not on PATH');

needsSandbox('bubblewrap').describe('without Docker, an image', () => {
  const imagesDir = tempDir();
  const host = useHost('bubblewrap', imagesDir);
  const stored = (folder) => listDir(join(host.dataDir, 'bubblewrap', folder));
  const named = (image) => host.spec({ 'task.toml': `environment.docker_image = "${image}"` });
  const built = (steps) =>
    host.spec({ 'task.toml': '', 'environment/Dockerfile': `FROM flat\n${steps}\n# ${unique()}` });
  const failure = (message) => ({ kind: 'task', message: expect.stringMatching(message) });
  let layers;
  beforeAll(() => {
    layers = makeLayers();
    writeFiles(imagesDir, { 'flat_latest.tar': layers[0], 'org_saved_1.tar': savedImage(layers) });
  });

  test('may be a root filesystem in an archive, which no trial changes', async () => {
    offerOnly();
    await outputOf(await host.create(named('flat')), 'rm /data/kept');
    expect(await outputOf(await host.create(named('flat')), INSPECT)).toBe('/,, /data/kept /data/removed\n');
  });

  needsSkopeo.test('may be saved by Docker', async () => {
    expect(await outputOf(await host.create(named('org/saved:1')), INSPECT)).toBe(UNPACKED);
  });

  const pullers = [
    { tool: 'skopeo', missing: hasSkopeo ? undefined : 'skopeo and umoci are not on PATH', triesAtOnce: 1 },
    { tool: 'Apptainer', missing: whyMissing('apptainer'), triesAtOnce: 3 },
  ];
  for (const { tool, missing, triesAtOnce } of pullers)
    skipping(missing ?? noRegistry).describe(`that ${tool} pulls`, () => {
      const registry = useRegistry();
      beforeEach(() => {
        const config = `[[registry]]\nlocation = "${registry.host}"\ninsecure = true\n`;
        process.env.HOME = writeFiles(tempDir(), { '.config/containers/registries.conf': config });
        if (tool === 'skopeo') return;
        const apptainer = findProgram('apptainer', 'singularity');
        offerOnly();
        process.env.PATH += `:${dirname(apptainer)}`;
      });

      test.each(LOGINS)("gets Docker's login from %s", async (where) => {
        registry.logIn(where);
        expect(await outputOf(await host.create(named(registry.newImage())), INSPECT)).toBe(UNPACKED);
      });

      test("without a login is the host's fault", async () => {
        await expect(host.create(named(registry.newImage()))).rejects.toMatchObject({
          kind: 'sandbox',
          message: expect.stringMatching(/no credentials.*docker login/),
        });
      });

      test('is named if the registry lacks it', async () => {
        registry.logIn();
        await expect(host.create(named(`${registry.host}/tiny:2`))).rejects.toMatchObject(
          failure(/Cannot pull.*manifest unknown[^]*--images-dir as 127.0.0.1_\d+_tiny_2/),
        );
      });

      test('comes once an outage is over', async () => {
        registry.logIn();
        const outage = registry.fail(503, triesAtOnce);
        expect(await outputOf(await host.create(named(registry.newImage())), INSPECT)).toBe(UNPACKED);
        expect(outage.refused).toBe(triesAtOnce);
      });
    });

  skipping(whyMissing('apptainer')).test('may be a SIF file', async () => {
    const [apptainer, sif] = [findProgram('apptainer', 'singularity'), join(tempDir(), 'an image.sif')];
    execFileSync(apptainer, [
      '-q',
      'build',
      '--disable-cache',
      sif,
      `docker-archive:${imagesDir}/org_saved_1.tar`,
    ]);
    expect(await outputOf(await host.create(named(sif)), INSPECT)).toBe(UNPACKED);
  });

  test.each([
    ['absent', /Cannot pull absent: that needs skopeo and umoci, or else apptainer/],
    ['absent.sif', /absent\.sif does not exist/],
    ['/etc', /"\/etc" is not an image's name/],
    ['torn', /Cannot unpack .*torn_latest\.tar: tar: /],
  ])('named %j fails with the cause, and leaves nothing', async (name, message) => {
    offerOnly();
    writeFiles(imagesDir, { 'torn_latest.tar': layers[0].subarray(0, 100_000) });
    const before = stored('images');
    await expect(host.create(named(name))).rejects.toMatchObject(failure(message));
    expect(stored('images')).toEqual(before);
  });

  test('is built once for 4 creates by 2 workers, here-documents included', async () => {
    const spec = built(
      `ENV WHO=me\nCOPY <<END /note\n$WHO \\$WHO\nEND\nRUN <<END\n#!/bin/bash\necho $RANDOM$RANDOM >/build\nEND
      RUN cat >>/note <<'END'\n$WHO\nEND`,
    );
    const workers = [host.provider, host.newProvider()];
    const outputs = await Promise.all(
      [0, 1, 0, 1].map(async (n) => {
        const sandbox = await workers[n].create({ ...spec, trialId: unique() }, new AbortController().signal);
        return outputOf(sandbox, 'cat /note /build');
      }),
    );
    expect([...new Set(outputs)]).toEqual([expect.stringMatching(/^me \$WHO\n\$WHO\n\d+\n$/)]);
  });

  test('whose build is aborted leaves no process or file', async () => {
    const token = `build-${unique()}`;
    const isBuilding = () =>
      listDir('/proc').some((pid) => {
        try {
          return readFileSync(`/proc/${pid}/cmdline`, 'utf8').startsWith(token);
        } catch {
          return false;
        }
      });
    const controller = new AbortController();
    const creating = host.provider.create(built(`RUN exec -a ${token} sleep 600`), controller.signal);
    await until(isBuilding);
    controller.abort(new Error('cancelled'));
    await expect(creating).rejects.toThrow('cancelled');
    await until(() => !isBuilding() && stored('builds').length === 0);
  });

  test('is refused by the line that cannot be built', () => {
    const steps =
      'ADD https://example.com/x /\nRUN --mount=type=secret,id=a --mount=type=cache,target=/c true\nFORM x\nFROM other';
    expect(host.provider.gaps(built(steps).task).refused).toEqual([
      'ADD from a URL (Dockerfile line 2)',
      'RUN --mount=type=secret,id=a (Dockerfile line 3)',
      'FORM (Dockerfile line 4)',
      'a second FROM (Dockerfile line 5)',
    ]);
  });

  test('is pruned only once no sandbox uses it and nobody wanted it lately', async () => {
    await Promise.all((await host.provider.list()).map((ref) => host.provider.destroy(ref)));
    const spec = built('RUN echo kept >/file');
    const sandbox = await host.create(spec);
    await host.provider.prune(Infinity);
    expect(await outputOf(sandbox, 'cat /file /data/kept')).toBe('kept\n');
    await host.provider.destroy(spec);
    await host.provider.prune(Date.now() - 600_000);
    expect(stored('images')).toHaveLength(2);
    await host.provider.prune(Infinity);
    expect(stored('images')).toEqual([]);
  });
});
