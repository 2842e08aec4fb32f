import { expect, test } from '@jest/globals';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { extract, pack } from 'tar-stream';
import {
  BadArchive,
  cleanArchive,
  MAX_ARTIFACT_BYTES,
  TooLarge,
} from '../../../activities/workspace/artifacts/archive';

function archiveOf(...headers) {
  const archive = pack();
  for (const header of [{ name: './', type: 'directory' }, ...headers])
    archive.entry(header, header.type ? undefined : 'x');
  archive.finalize();
  return archive;
}

async function kept(archive, exclude = []) {
  const { bytes } = await cleanArchive(archive, { at: '/app/out', root: 'out', exclude });
  const names = [];
  for await (const entry of Readable.from([bytes]).pipe(extract())) {
    names.push(entry.header.name);
    entry.resume();
  }
  return names.slice(1);
}

const link = (name, linkname, type = 'symlink') => ({ name, linkname, type });

test('an artifact keeps what stays inside it, and nothing else', async () => {
  const inside = [
    { name: './a' },
    { name: './d/', type: 'directory' },
    link('./d/up', '../a'),
    link('./d/rooted', '/app/out/a'),
    link('./self', '.'),
    link('./twin', './a', 'link'),
  ];
  const outside = [
    ...[
      { name: './../x' },
      { name: '/tests/test.sh' },
      { name: './self/through' },
      { name: './twin' },
      { name: './pipe', type: 'fifo' },
    ],
    ...[
      link('./absolute', '/tests'),
      link('./through', '/app/out/../../tests'),
      link('./d/above', '../..'),
      link('./chain', 'self/..'),
      link('./hard', '/etc/passwd', 'link'),
    ],
  ];
  expect(await kept(archiveOf(...inside, ...outside))).toEqual([
    'out/a',
    'out/d',
    'out/d/up',
    'out/d/rooted',
    'out/self',
    'out/twin',
  ]);
});

test("exclude follows tar's rules", async () => {
  const folders = ['./cache/', './d/'].map((name) => ({ name, type: 'directory' }));
  const files = ['cache/a', 'd/b.tmp', 'd/top', 'top', 'cached', 'n1', 'nx'].map((name) => ({
    name: `./${name}`,
  }));
  expect(await kept(archiveOf(...folders, ...files), ['cache', '*.tmp', './top', 'n[0-9]'])).toEqual([
    'out/d',
    'out/d/top',
    'out/cached',
    'out/nx',
  ]);
});

test('a damaged or huge archive is told from a connection that broke', async () => {
  const whole = await buffer(archiveOf({ name: './a' }));
  await expect(kept(Readable.from([whole.subarray(0, 700)]))).rejects.toThrow(BadArchive);

  await expect(kept(archiveOf({ name: `./${'a'.repeat(3001)}` }))).rejects.toThrow('longer than 3000 bytes');

  const huge = pack();
  huge.entry({ name: 'a', size: MAX_ARTIFACT_BYTES }).on('error', () => undefined);
  await expect(kept(huge)).rejects.toThrow(TooLarge);

  const reset = new Error('reset');
  await expect(
    kept(
      new Readable({
        read() {
          this.destroy(reset);
        },
      }),
    ),
  ).rejects.toBe(reset);
});
