/** Models' own templates, as TRL ships them, rendered by us and by transformers. */
import { beforeAll, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { verdicts } from '../../../../bench/templates/verdicts';
import { skipping } from '../../../support/skip';
import { tempDir } from '../../../support/tasks';
import { writeTokenizer } from './fixture';
import { PYTHON_RENDERINGS } from './jinja-cases';

const python = process.env.TRIALFLOW_TEST_TRL_PYTHON;
const run = (script: string, input = '') => execFileSync(python, ['-c', script], { input, encoding: 'utf8' });

const FORMATS = {
  qwen3: 'hermes',
  qwen3_6: 'qwen3_coder',
  qwen3_coder_v2: 'qwen3_coder',
  glm4moe: 'glm',
  glm5_3: 'glm',
  llama3_1: 'llama3',
  llama3_2: 'llama3',
  gptoss: 'harmony',
  deepseekv3: 'deepseek_v3',
  deepseekv3_v3: 'deepseek_v3',
  deepseekv3_v5: 'deepseek_v3',
  deepseekv4_1_flash: 'deepseek_dsml',
  deepseekv4_1_flash_1017: 'deepseek_dsml',
};

skipping(python ? undefined : 'TRIALFLOW_TEST_TRL_PYTHON names no Python with TRL').describe(
  'beside transformers',
  () => {
    let found;
    beforeAll(async () => {
      const trl = run('import importlib.util as u; print(u.find_spec("trl").origin)').trim();
      const templates = Object.keys(FORMATS).map((name) => join(trl, '../chat_templates', `${name}.jinja`));
      const vocabulary = tempDir();
      writeTokenizer(vocabulary, 'llama');
      found = await verdicts(templates, { python, vocabulary, dir: tempDir() });
    });

    test.each(Object.entries(FORMATS))(
      '%s gives the same ids, and its calls read back as %s',
      (name, format) => {
        expect(found[name]).toEqual([
          { summary: 'match', differences: [] },
          { summary: `match, ${format}`, differences: [] },
        ]);
      },
    );

    test('Jinja2 gives what our own cases expect', () => {
      const script =
        'import jinja2, json, sys; print(json.dumps([[s, jinja2.Template(s).render()] for s, _ in json.load(sys.stdin)]))';
      expect(JSON.parse(run(script, JSON.stringify(PYTHON_RENDERINGS)))).toEqual(PYTHON_RENDERINGS);
    });
  },
);
