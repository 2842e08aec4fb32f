/** An image of only bash, coreutils and their libraries. */
import { execFileSync } from 'node:child_process';
import { sha256 } from '../../../core/digest';
import { tempDir, writeFiles } from '../../support/tasks';

const CONFIG = { Env: ['PATH=/usr/bin:/bin', 'FROM_IMAGE=a $b'], WorkingDir: '/testbed' };
export const INSPECT = 'echo "$PWD,$FROM_IMAGE," /data/*';
export const UNPACKED = '/testbed,a $b, /data/added /data/kept\n';

const tar = (dir, ...names) =>
  execFileSync('tar', ['--owner=0', '--group=0', '-cC', dir, ...names], { maxBuffer: 2 ** 28 });
const digestOf = (bytes) => `sha256:${sha256(bytes)}`;

/** Two layers, of which the second removes a file. */
export function makeLayers() {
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
export function savedImage(layers) {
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
