import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

export const ROOT = join(__dirname, '..', '..');
export const PAGES = ['README.md', ...readdirSync(join(ROOT, 'docs')).map((name) => `docs/${name}`)].filter(
  (name) => name.endsWith('.md'),
);
export const WALKTHROUGH = 'docs/walkthrough.md';
const FENCE = /^```(\w*)\n(.*?)^```$/gms;

export const read = (page: string) => readFileSync(join(ROOT, page), 'utf8');
export const prose = (page: string) => read(page).replace(FENCE, '');
export const blocks = (language: RegExp) =>
  PAGES.flatMap((page) =>
    [...read(page).matchAll(FENCE)].flatMap(([, tag, code]) => (language.test(tag) ? { page, code } : [])),
  );
