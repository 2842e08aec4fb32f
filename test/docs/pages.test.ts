/** The manual's links and requests, checked against the product. */
import { describe, expect, test } from '@jest/globals';
import { existsSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { runInThisContext } from 'node:vm';
import { groupRequestSchema } from '../../core/group';
import { trialRequestSchema } from '../../core/request';
import { blocks, PAGES, prose, read, ROOT } from './manual';

const anchors = (page) =>
  [...prose(page).matchAll(/^#+ (.*)/gm)].map(([, title]) =>
    title
      .toLowerCase()
      .replace(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );

describe('in the manual', () => {
  test('every link leads somewhere, and the README leads to every page', () => {
    const broken = PAGES.flatMap((page) =>
      [...prose(page).matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)].flatMap(([link, file, anchor]) => {
        const target = file ? join(dirname(page), file) : page;
        const found = existsSync(join(ROOT, target)) && (!anchor || anchors(target).includes(anchor));
        return found ? [] : `${page}: ${link}`;
      }),
    );
    expect(broken).toEqual([]);
    expect(PAGES.slice(1).filter((page) => !read('README.md').includes(`(${page}`))).toEqual([]);
  });

  test('every request is accepted', () => {
    // A result has a status, and a dataset's row a prompt.
    const requests = blocks(/^jsonc?$/)
      .filter(({ code }) => code.startsWith('{'))
      .map(({ page, code }) => ({ page, body: runInThisContext(`(${code})`) }))
      .filter(({ body }) => 'task' in body && !('status' in body) && !('prompt' in body));
    expect(requests.length).toBeGreaterThan(2);
    for (const { page, body } of requests) {
      const schema = 'n' in body ? groupRequestSchema : trialRequestSchema;
      expect([page, schema.safeParse(JSON.parse(JSON.stringify(body))).error]).toEqual([page, undefined]);
    }
  });
});
