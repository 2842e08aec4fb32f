/** Where images come from without Docker. The image is tiny: bash, coreutils and their libraries. */
import { afterEach, beforeAll, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, realpathSync, symlinkSync } from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { dirname, join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { listDir } from '../../activities/files';
import { findProgram } from '../../activities/programs';
import { sha256 } from '../../core/digest';
import { whyMissing } from '../support/sandboxes';
import { needsSandbox, skipping } from '../support/skip';
import { tempDir, writeFiles } from '../support/tasks';
import { outputOf, unique, until, useHost } from './harness';

const CONFIG = { Env: ['PATH=/usr/bin:/bin', 'FROM_IMAGE=a $b'], WorkingDir: '/testbed' };
const INSPECT = 'echo "$PWD,$FROM_IMAGE," /data/*';
const UNPACKED = '/testbed,a $b, /data/added /data/kept\n';

const tar = (dir, ...names) =>
  execFileSync('tar', ['--owner=0', '--group=0', '-cC', dir, ...names], { maxBuffer: 2 ** 28 });
const digestOf = (bytes) => `sha256:${sha256(bytes)}`;

/** Two layers, of which the second removes a file. */
function makeLayers() {
  const root = writeFiles(tempDir(), {
    'data/kept': '',
    'data/removed': '',
    'etc/passwd': 'root:x:0:0::/:\n',
  });
  const copy = `cd "$1"; mkdir -p usr/bin dev proc sys tmp; ln -s usr/bin bin; ln -s bash usr/bin/sh
    for name in bash cat chmod cp dd env head mkdir rm sleep split wc; do
      program=$(type -P $name); cp "$program" usr/bin; cp -L --parents $(ldd "$program" | grep -o '/[^ ]*') .
    done`;
  execFileSync('bash', ['-c', copy, '-', root]);
  return [tar(root, '.'), tar(writeFiles(tempDir(), { 'data/.wh.removed': '', 'data/added': '' }), 'data')];
}

const configOf = (layers) =>
  JSON.stringify({
    os: 'linux',
    architecture: process.arch.replace('x64', 'amd64'),
    config: CONFIG,
    rootfs: { type: 'layers', diff_ids: layers.map(digestOf) },
  });

/** As `docker save` writes it. */
function savedImage(layers) {
  const manifest = JSON.stringify([
    { Config: 'config.json', RepoTags: ['tiny:1'], Layers: ['0.tar', '1.tar'] },
  ]);
  const files = {
    'manifest.json': manifest,
    'config.json': configOf(layers),
    '0.tar': layers[0],
    '1.tar': layers[1],
  };
  return tar(writeFiles(tempDir(), files), ...Object.keys(files));
}

/** A registry on loopback with the one image tiny:1. */
async function startRegistry(layers) {
  const blobs = new Map();
  const blob = (type, content) => {
    blobs.set(digestOf(content), content);
    return {
      mediaType: `application/vnd.oci.image.${type}`,
      digest: digestOf(content),
      size: content.length,
    };
  };
  const mediaType = 'application/vnd.oci.image.manifest.v1+json';
  const manifest = JSON.stringify({
    schemaVersion: 2,
    mediaType,
    config: blob('config.v1+json', configOf(layers)),
    layers: layers.map((layer) => blob('layer.v1.tar+gzip', gzipSync(layer, { level: 1 }))),
  });
  blobs.set('1', manifest).set(digestOf(manifest), manifest).set('', '{}');
  const server = createServer(({ url }, response) => {
    const found = blobs.get(url.split('/').at(-1));
    const missing = JSON.stringify({ errors: [{ code: 'MANIFEST_UNKNOWN', message: 'manifest unknown' }] });
    const headers = { 'content-type': mediaType, ...(found && { 'docker-content-digest': digestOf(found) }) };
    response.writeHead(found ? 200 : 404, headers).end(found ?? missing);
  });
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

const environment = { ...process.env };
afterEach(() => void (process.env = { ...environment }));

/** Leaves on PATH only what a sandbox needs, and these programs. */
function offerOnly(...programs) {
  const dir = tempDir();
  for (const name of 'bash bwrap chmod mkdir mkfifo mount rm rmdir tar unshare'.split(' ').concat(programs))
    symlinkSync(realpathSync(findProgram(name)), join(dir, name));
  process.env.PATH = dir;
}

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

  needsSkopeo.test('is pulled with skopeo, and one that the registry lacks is named', async () => {
    const registry = await startRegistry(layers);
    const config = `[[registry]]\nlocation = "${registry}"\ninsecure = true\n`;
    process.env.HOME = writeFiles(tempDir(), { '.config/containers/registries.conf': config });
    expect(await outputOf(await host.create(named(`${registry}/tiny:1`)), INSPECT)).toBe(UNPACKED);
    await expect(host.create(named(`${registry}/tiny:2`))).rejects.toMatchObject(
      failure(/Cannot pull.*manifest unknown[^]*--images-dir as 127.0.0.1_\d+_tiny_2/),
    );
  });

  skipping(whyMissing('apptainer')).test('is pulled with Apptainer, or may be a SIF file', async () => {
    const registry = await startRegistry(layers);
    const [apptainer, sif] = [findProgram('apptainer', 'singularity'), join(tempDir(), 'an image.sif')];
    execFileSync(apptainer, [
      '-q',
      'build',
      '--disable-cache',
      sif,
      `docker-archive:${imagesDir}/org_saved_1.tar`,
    ]);
    expect(await outputOf(await host.create(named(sif)), INSPECT)).toBe(UNPACKED);

    offerOnly();
    process.env.PATH += `:${dirname(apptainer)}`;
    expect(await outputOf(await host.create(named(`${registry}/tiny:1`)), INSPECT)).toBe(UNPACKED);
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
