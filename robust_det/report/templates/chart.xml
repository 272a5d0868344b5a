{# A `Chart` as SVG. Lengths are in pixels. #}
{% set has_names = not chart.y.label %}
{% set left, right, top = (165 if has_names else 58), 475, 32 %}
{% set bottom = top + (22 * chart.y.ticks | length if has_names else 225) %}
{% set legend_top = bottom + 62 %}
{% set height = legend_top + 19 * chart.legend | length %}
{% set markers = {
  "o": "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0",
  "s": "m-3.2-3.2h6.4v6.4h-6.4z",
  "D": "m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z",
  "^": "m0-4.5l4.5 8h-9z",
  "v": "m0 4.5l4.5-8h-9z",
  "P": "m-1.5-4.5h3v3h3v3h-3v3h-3v-3h-3v-3h3z",
} %}
{% macro x(value) %}{{ (left + (right - left) * chart.x.share(value)) | round(1) }}{% endmacro %}
{% macro y(value) %}{{ (bottom - (bottom - top) * chart.y.share(value)) | round(1) }}{% endmacro %}
{% macro stroke(series) %}fill="none" stroke="{{ series.colour }}" stroke-width="2" stroke-dasharray="{% for length in series.dashes %}{{ 2 * length }} {% else %}none{% endfor %}"{% endmacro %}
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 500 {{ height }}" width="500" height="{{ height }}" font-family="system-ui, sans-serif" font-size="13" text-anchor="middle">
<rect width="100%" height="100%" fill="#fff"/>
<text x="250" y="18" font-size="16">{{ chart.title }}</text>
{% for value, text in chart.y.ticks.items() %}
<path d="M{{ left - 4 }} {{ y(value) }}H{{ right }}" stroke="#e8e8e8"/>
<text x="{{ left - 7 }}" y="{{ y(value) }}" dy="4" text-anchor="end">{{ text }}</text>
{% endfor %}
{% for value, text in chart.x.ticks.items() %}
<path d="M{{ x(value) }} {{ bottom }}v4" stroke="#000"/>
<text x="{{ x(value) }}" y="{{ bottom + 18 }}">{{ text }}</text>
{% endfor %}
<path d="M{{ left }} {{ top }}V{{ bottom }}H{{ right }}" fill="none" stroke="#000"/>
<text x="{{ (left + right) / 2 }}" y="{{ bottom + 38 }}">{{ chart.x.label }}</text>
<text transform="translate(14 {{ (top + bottom) / 2 }}) rotate(-90)">{{ chart.y.label }}</text>
{% for series in chart.series %}
{% if series.band %}
<polygon fill="{{ series.colour }}" opacity=".13" points="{% for low, _ in series.band %}{{ x(series.x[loop.index0]) }},{{ y(low) }} {% endfor %}{% for _, high in series.band | reverse %}{{ x(series.x[-loop.index]) }},{{ y(high) }} {% endfor %}"/>
{% endif %}
{% if series.is_joined %}
<path {{ stroke(series) }} d="{% for across, up in series.points %}{% if loop.first %}M{% elif series.is_stepped %}H{{ x(across) }}L{% else %}L{% endif %}{{ x(across) }} {{ y(up) }}{% endfor %}"/>
{% endif %}
{% if series.marker %}
<path fill="{{ series.colour }}" d="{% for across, up in series.points %}M{{ x(across) }} {{ y(up) }}{{ markers[series.marker] }}{% endfor %}"/>
{% endif %}
{% endfor %}
{% for series in chart.legend %}
<g transform="translate(58 {{ legend_top + 19 * loop.index0 }})">
{% if series.is_joined %}<path {{ stroke(series) }} d="M0 0H36"/>{% endif %}
{% if series.marker %}<path fill="{{ series.colour }}" d="M18 0{{ markers[series.marker] }}"/>{% endif %}
<text x="44" y="4" text-anchor="start" font-size="12">{{ series.label }}</text>
</g>
{% endfor %}
</svg>
