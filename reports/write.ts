/**
 * Writes the page a trial at a time. Everything that a model, a task or a user wrote goes in as gzipped JSON in base64,
 * so none of it can be markup, and the page's policy allows no script but its own and no request at all.
 */
import { createHash } from 'node:crypto';
import { mkdir, open, readFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { compare } from '../core/compare';
import { rowOf } from '../core/rows';
import { groupBy } from '../core/scoreboard';
import type { Store } from '../store/store';
import { detailId, OVERVIEW_ID, type Overview } from './data';
import { detailOf, readMaterial, withForks, type Material } from './detail';
import { Families } from './forks';
import type { Selection } from './selection';

/** Characters kept of each text. A trial gets the first that fits its share of the page. */
const TEXT_LENGTHS = [12_000, 3000, 800, 200];
const READ_AHEAD = 16;

const hashOf = (source: string): string => `'sha256-${createHash('sha256').update(source).digest('base64')}'`;

/** The id is encoded, since a stored result could hold any. */
const packed = (id: string, value: unknown): string =>
  `<script type="application/gzip" id="${encodeURIComponent(id)}">${gzipSync(JSON.stringify(value)).toString('base64')}</script>\n`;

/** The page's script and style, as the build left them. */
export function builtPage(script: 'page' | 'dashboard'): Promise<[string, string]> {
  const built = join(dirname(require.resolve('trialflow/package.json')), 'dist', 'reports');
  return Promise.all([
    readFile(join(built, `${script}.js`), 'utf8'),
    readFile(join(built, 'page.css'), 'utf8'),
  ]);
}

/** Allows the page's own script and style, and nothing else. */
export const policyFor = (script: string, style: string): string =>
  `default-src 'none'; script-src ${hashOf(script)}; style-src ${hashOf(style)}`;

function fitted(material: Material, maxBytes: number): { element: string; isTight: boolean } {
  const at = (length: number): string => packed(detailId(material.result.id), detailOf(material, length));
  for (const length of TEXT_LENGTHS) {
    const element = at(length);
    if (element.length <= maxBytes) return { element, isTight: length !== TEXT_LENGTHS[0] };
  }
  return { element: at(0), isTight: true };
}

/** Returns the page's size, and how many trials had to be shortened to keep it near `maxBytes`. */
export async function writeReport(
  store: Store,
  { name, results, runs, byRun, unfinished }: Selection,
  file: string,
  maxBytes: number,
): Promise<{ bytes: number; shortened: number }> {
  const [script, style] = await builtPage('page');
  const setup = new Set(runs.map(({ sandbox }) => `${sandbox} sandbox`));
  const byParent = groupBy(results, ({ fork_of }) => fork_of?.trial ?? '');
  const ids = new Set(results.map(({ id }) => id));
  const families = new Families(
    store,
    (id) => byParent.get(id) ?? [],
    (id) => ids.has(id),
  );
  let [bytes, shortened] = [0, 0];

  await mkdir(dirname(file), { recursive: true });
  const page = await open(file, 'w');
  const add = async (html: string): Promise<void> => {
    bytes += Buffer.byteLength(html);
    await page.appendFile(html);
  };
  try {
    await add(`<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="${policyFor(script, style)}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>trialflow report</title>
<style>${style}</style>
<main><p class="empty">Loading… This page needs JavaScript.</p></main>
`);
    for (let start = 0; start < results.length; start += READ_AHEAD) {
      const some = results.slice(start, start + READ_AHEAD);
      const materials = await Promise.all(
        some.map(async (result) => withForks(store, await readMaterial(store, result), families)),
      );
      for (const [index, material] of materials.entries()) {
        const agent = material.trajectory?.agent;
        if (agent) setup.add(`${agent.name} agent${agent.model === undefined ? '' : ` on ${agent.model}`}`);
        // What a short trial leaves of its share goes to the others.
        const { element, isTight } = fitted(
          material,
          (maxBytes - bytes - script.length) / (results.length - start - index),
        );
        if (isTight) shortened++;
        await add(element);
      }
    }
    const overview: Overview = { name, setup: [...setup].reverse(), unfinished, trials: results.map(rowOf) };
    if (byRun.size > 1) {
      const [first = []] = byRun.values();
      overview.trials = [...byRun].flatMap(([run, own]) => own.map((result) => ({ ...rowOf(result), run })));
      overview.runs = [...byRun].map(([run, own]) => ({
        name: run,
        comparison: own === first ? undefined : compare(first, own),
      }));
    }
    await add(`${packed(OVERVIEW_ID, overview)}<script>${script}</script>\n</html>\n`);
  } finally {
    await page.close();
  }
  return { bytes, shortened };
}
