"""The stylesheet of a result. `&` stands for the view, outside which no rule reaches."""

STYLE = """
& .bp-card { border: 1px solid var(--bp-rule); border-radius: 8px; min-width: 560px }
& .bp-pattern { --bp-hue: var(--bp-grey) }
& .bp-model { --bp-hue: var(--bp-blue) }
& .bp-tool { --bp-hue: var(--bp-teal) }
& .bp-retrieval { --bp-hue: var(--bp-violet) }
& .bp-human { --bp-hue: var(--bp-green) }
& .bp-ok { --bp-hue: var(--bp-green) }
& .bp-failed { --bp-hue: var(--bp-red) }
& .bp-waiting, & .bp-stopped { --bp-hue: var(--bp-amber) }

& .bp-head { padding: 12px 16px 14px }
& .bp-top { display: flex; flex-wrap: wrap; align-items: baseline; gap: 2px 10px }
& .bp-title { font-weight: 600; unicode-bidi: isolate; overflow-wrap: anywhere }
& .bp-totals { margin-left: auto; color: var(--bp-soft); font-size: 12px }
& .bp-badge {
  padding: 0 8px; border-radius: 10px; font-size: 11.5px; line-height: 19px; font-weight: 600;
  color: color-mix(in srgb, var(--bp-hue) 58%, currentColor); white-space: nowrap;
  background: color-mix(in srgb, var(--bp-hue) 15%, transparent); unicode-bidi: isolate;
}
& pre {
  all: revert; margin: 0; font: 12px/1.55 var(--bp-mono); white-space: pre-wrap;
  overflow-wrap: anywhere; max-height: 22em; overflow: auto; unicode-bidi: plaintext;
}
& .bp-answer pre { font: inherit; font-size: 14.5px; margin-top: 10px; max-height: 30em }
& .bp-prose {
  font-size: 14.5px; margin-top: 10px; max-height: 30em; overflow: auto; overflow-wrap: anywhere;
}
& .bp-prose :where(:not(span)) { all: revert; unicode-bidi: plaintext }
& .bp-prose :is(p, ul, ol, pre, table, blockquote, hr) { margin: 0 0 8px }
& .bp-prose :is(h1, h2, h3, h4, h5, h6) { margin: 12px 0 4px; font-size: 1em; font-weight: 600 }
& .bp-prose :is(h1, h2) { font-size: 1.12em }
& .bp-prose > :first-child { margin-top: 0 }
& .bp-prose > :last-child, & .bp-prose li > :is(ul, ol) { margin-bottom: 0 }
& .bp-prose a { color: color-mix(in srgb, var(--bp-blue) 65%, currentColor) }
& .bp-prose code { font: 12.5px/1.55 var(--bp-mono) }
& .bp-prose pre { padding: 8px 12px; white-space: pre-wrap }
& .bp-prose :is(pre, :not(pre) > code) { border-radius: 5px; background: var(--bp-wash) }
& .bp-prose blockquote { padding-left: 12px; border-left: 3px solid var(--bp-rule) }
& .bp-prose table { border-collapse: collapse; font: inherit; color: inherit }
& .bp-prose :is(th, td) { padding: 3px 10px; border: 1px solid var(--bp-rule) }
& .bp-cite, & .bp-warning { color: color-mix(in srgb, var(--bp-hue) 58%, currentColor) }
& .bp-cite { font-weight: 600; cursor: help; text-decoration: underline dotted }
& .bp-cite.bp-failed { text-decoration: underline wavy }
& .bp-warning { margin-top: 8px; font-weight: 500 }
& .bp-sources { margin: 8px 0 0 -6px }
& .bp-sources .bp-row { padding-right: 6px }
& .bp-sources pre {
  font: inherit; max-height: 12em; margin: 0 0 6px 21px; padding: 6px 12px; border-radius: 6px;
  background: var(--bp-wash);
}
& .bp-place, & .bp-route { overflow: hidden; text-overflow: ellipsis; unicode-bidi: isolate }
& .bp-note, & .bp-cut { color: var(--bp-soft); font-size: 12px }
& .bp-cut { display: block; margin: 4px 0; font-style: italic }
& .bp-foot { padding: 7px 16px; border-top: 1px solid var(--bp-rule) }

& .bp-tree {
  padding: 2px 8px 8px; border-top: 1px solid var(--bp-rule);
  max-height: var(--bp-height, 720px); overflow-y: auto;
}
& details { position: relative }
& .bp-row {
  display: flex; align-items: center; gap: 7px; height: 25px; padding: 0 54px 0 6px;
  border-radius: 5px; white-space: nowrap; list-style: none; font-size: 12.5px;
  line-height: 21px;
}
& summary { cursor: pointer }
& summary::-webkit-details-marker { display: none }
& summary:hover { background: var(--bp-wash) }
& summary:focus-visible { outline: 2px solid var(--bp-blue); outline-offset: -2px }
& summary.bp-row::before {
  content: ""; flex: none; width: 4px; height: 4px; margin: 0 2px 0 1px; opacity: .55;
  border: solid; border-width: 0 1.5px 1.5px 0; transform: rotate(-45deg);
}
& [open] > summary.bp-row::before { transform: rotate(45deg) }
& .bp-columns { color: var(--bp-soft); font-size: 11px; height: 28px }
& .bp-columns > span { font-size: inherit; color: inherit }
& .bp-below { margin-left: 10px; padding-left: 4px; border-left: 1px solid var(--bp-rule) }
& .bp-kind { color: color-mix(in srgb, var(--bp-hue) 58%, currentColor) }
& .bp-name, & .bp-gist { overflow: hidden; text-overflow: ellipsis; unicode-bidi: isolate }
& .bp-name { font-weight: 500; min-width: 1em }
& .bp-gist { flex: 1 1 0; width: 0; color: var(--bp-soft); margin-right: 8px }
& .bp-parent[open] > summary > .bp-gist { visibility: hidden }
& .bp-lane { flex: none; width: clamp(70px, 17vw, 190px); position: relative }
& .bp-bar {
  position: absolute; top: -3px; height: 6px; min-width: 2px; border-radius: 2px;
  background: var(--bp-hue); opacity: .85;
}
& .bp-pattern > .bp-lane > .bp-bar { opacity: .45 }
& .bp-n {
  flex: none; width: 58px; text-align: right; color: var(--bp-soft);
  font-variant-numeric: tabular-nums;
}
& .bp-fold { padding-left: 21px; font-style: italic }
& .bp-fold > .bp-n { font-style: normal }
& .bp-own { position: static }
& .bp-own > summary {
  position: absolute; top: 4px; right: 3px; padding: 0 5px; border-radius: 4px; list-style: none;
  font-size: 10.5px; line-height: 17px; color: var(--bp-soft);
}
& .bp-own > summary:hover, & .bp-own[open] > summary { background: var(--bp-rule) }

& .bp-panel {
  display: grid; grid-template-columns: 72px minmax(0, 1fr); gap: 6px 12px; padding: 9px 12px;
  margin: 2px 4px 6px 21px; border-radius: 6px; background: var(--bp-wash);
}
& .bp-head .bp-panel { margin: 10px 0 0 }
& .bp-key { color: var(--bp-soft); font-size: 11.5px; line-height: 18.6px; overflow-wrap: anywhere }
& .bp-caption { font-size: 12px; font-weight: 500; unicode-bidi: isolate; overflow-wrap: anywhere }
& .bp-file {
  display: inline-block; vertical-align: top; max-width: 100%; margin: 3px 6px 3px 0;
  padding: 3px 8px; border: 1px solid var(--bp-rule); border-radius: 6px;
}
& .bp-picture {
  display: block; width: 144px; height: 96px; margin: 5px auto 3px; print-color-adjust: exact;
  background-size: contain; background-position: center; background-repeat: no-repeat;
  background-color: color-mix(in srgb, var(--bp-grey) 30%, transparent); border-radius: 3px;
}
""".replace("&", ".bp.bp.bp")  # JupyterLab's rules for `pre` weigh more than two classes
