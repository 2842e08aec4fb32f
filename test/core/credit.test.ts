import { describe, expect, test } from '@jest/globals';
import { readFileSync } from 'node:fs';
import { creditArrays } from '../../core/credit/arrays';
import { findBlocks, keepOnly, rankBlocks } from '../../core/credit/blocks';
import { isStrictTestPath, testPathRule } from '../../core/credit/test-paths';
import { countTests, utility } from '../../core/credit/utility';
import { parseTrialRequest } from '../../core/request-checks';
import { needsShared, sharedPath } from '../support/skip';

needsShared('vectors/credit.json').describe("the original implementation's cases", () => {
  const cases = (kind) => {
    const all = JSON.parse(readFileSync(sharedPath('vectors/credit.json'), 'utf8'))[kind];
    expect(all).toHaveLength(100);
    return all;
  };
  const near = (value) => expect.closeTo(value, 12);

  test('blocks and selection', () => {
    for (const { snapshots, key, episodes, selected } of cases('selection')) {
      const blocks = findBlocks(snapshots, isStrictTestPath);
      expect(blocks.map((block) => ({ ...block, eligible: block.reason === 'ok' }))).toEqual(episodes);
      expect(rankBlocks(blocks, key)[0]?.idx ?? null).toBe(selected);
    }
  });

  test('utility', () => {
    for (const vector of cases('utility')) expect(utility(vector, vector)).toEqual(near(vector.utility));
  });

  test('arrays', () => {
    for (const { loss_mask, spans, delta, lam, cap, expected } of cases('arrays'))
      expect(creditArrays({ mask: loss_mask, spans, delta, lambda: lam, cap })).toMatchObject({
        localized: expected.localized.map(near),
        broadcast: expected.broadcast.map(near),
        scale: near(expected.s),
      });
  });
});

describe('edit credit', () => {
  test('a test path is known by a whole component or by its file name', () => {
    const tests = ['tests/a.py', 'a/testing/b.c', 'test_data/a', 'a/b_tests.py', 'a/conftest.py'];
    const others = ['src/attest/d.py', 'latest.py', 'tests.py', 'a_test.go'];
    expect([...tests, ...others].filter(isStrictTestPath)).toEqual(tests);
  });

  test("rule net knows other languages' tests and their configuration, and spares product code", () => {
    const tests = `a_test.go a.test.ts a.spec.js src/__tests__/a.js spec/a.rb app/FooTest.java Tests/a.swift Foo.Tests/a.cs
      a_test.cc pkg/testdata/x app/tests.py test.py pytest.ini tox.ini lib/sitecustomize.py conftest.py pytest.py bin/test pytest/__main__.py
      src/test/java/Helper.java packages/a/test/util.js testing/util.py pkg/tests/util.py jest.config.mjs tests/数.py`;
    const others = `django/test/client.py numpy/testing/utils.py latest.py contest.go src/Contest.java attest/a.c
      src/_pytest/unittest.py inspect.rb pyproject.toml ... testimony.md`;
    const isTest = testPathRule({ also: [], except: [] });
    expect(tests.split(/\s+/).filter((path) => !isTest(path))).toEqual([]);
    expect(others.split(/\s+/).filter(isTest)).toEqual([]);
  });

  test('test paths can be added and excepted', () => {
    const isTest = testPathRule({ also: ['/checks/', '*.golden'], except: ['tests/lib/'] });
    const paths = ['checks/a', 'x/b.golden', 'tests/a', 'x/checks/a', 'tests/lib/a', '...', 'new\nline'];
    expect(paths.filter(isTest)).toEqual(paths.slice(0, 3));
  });

  test('a scratch script disqualifies its block under rule strict, and not under rule net', () => {
    const snapshots = [
      { step: -1, tree: 'a', changed: [] },
      { step: 0, tree: 'b', changed: ['fix.py', 'scratch.py'] },
      { step: 1, tree: 'b', changed: [] },
      { step: 2, tree: 'c', changed: ['scratch.py'] },
    ];
    expect(findBlocks(snapshots, isStrictTestPath)[0].reason).toBe('path_edited_later');
    expect(findBlocks(keepOnly(new Set(['fix.py']), snapshots), isStrictTestPath)).toMatchObject([
      { paths: ['fix.py'], reason: 'ok' },
    ]);
  });

  test("tests are counted against the task's own lists, once each", () => {
    const expected = { failToPass: ['a', 'a', 'b'], passToPass: ['c', 'd'] };
    const passed = { failToPass: ['a', 'a', 'invented'], passToPass: ['c'] };
    expect(countTests(expected, passed, false)).toEqual({
      resolved: false,
      f2p_pass: 1,
      f2p_total: 2,
      p2p_nonpass: 1,
    });
  });

  test('arrays stay finite when the mass underflows, and say when the cut took the whole block', () => {
    const input = { mask: [1, 1], spans: [[0, 1]], delta: 1e-200, lambda: 1e-200, cap: 1 };
    expect(creditArrays(input)).toMatchObject({ localized: [0, 0], scale: 1, block_tokens: 1 });
    expect(creditArrays({ ...input, spans: [], delta: 1, lambda: 1 })).toMatchObject({
      broadcast: [0, 0],
      block_tokens: 0,
    });
  });

  test.each([{ cap: -1 }, { cap: NaN }, { lambda: -1 }])('the setting %j is refused', (credit) => {
    expect(() => parseTrialRequest({ task: 't', agent: { name: 'nop' }, credit }, {})).toThrow(
      `credit.${Object.keys(credit)[0]}`,
    );
  });

  test('arrays are refused for a delta that is not finite', () => {
    expect(() => creditArrays({ mask: [1], spans: [[0, 1]], delta: NaN, lambda: 1, cap: 1 })).toThrow(
      'delta NaN',
    );
  });
});
